"""Repairs and hand edits for `Model.patch`."""

from nbconvert_kit.core import edits as _edits
from nbconvert_kit.core import softmax as _softmax
from nbconvert_kit.core import state as _state
from nbconvert_kit.core import training as _training
from nbconvert_kit.formats.onnx import repairs as _onnx
from nbconvert_kit.formats.onnx import rewrites as _rewrites
from nbconvert_kit.formats.tensorflow import fixes as _tensorflow
from nbconvert_kit.inspect.offers import offers as offers

add_softmax = _softmax.AddSoftmax
apply = _edits.Apply
bind = _edits.Bind
cut = _edits.Cut
preprocess = _edits.Preprocess
remove_node = _edits.RemoveNode
rename = _edits.Rename
reorder = _edits.Reorder
replace_node = _edits.ReplaceNode
set_attribute = _edits.SetAttribute
set_dtype = _edits.SetDtype
set_shape = _edits.SetShape
set_weight = _edits.SetWeight

keep_batch_statistics = _training.KeepBatchStatistics
keep_dropout = _training.KeepDropout
remove_augmentation = _training.RemoveAugmentation
remove_dropout = _training.RemoveDropout
use_learned_statistics = _training.UseLearnedStatistics

expose_state = _state.ExposeState
reset_state = _state.ResetState

assume_opset = _onnx.AssumeOpset
drop_unused_nodes = _onnx.DropUnusedNodes
expand_operator = _rewrites.ExpandOperator
lower_ir_version = _onnx.LowerIrVersion
merge_duplicates = _onnx.MergeDuplicates
number_nodes = _onnx.NumberNodes
set_opset = _onnx.SetOpset
sort_nodes = _onnx.SortNodes
unlist_weights = _onnx.UnlistWeights

cut_input_pipeline = _tensorflow.CutInputPipeline
drop_training_nodes = _tensorflow.DropTrainingNodes
fold_batch_norm = _tensorflow.FoldBatchNorm
fold_branches = _tensorflow.FoldBranches
freeze_variables = _tensorflow.FreezeVariables
