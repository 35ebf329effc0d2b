"""What generated code needs and PyTorch lacks. A helper is written only into code that calls it."""

HELPERS = {
    "pad_same": '''
def pad_same(x, kernel_size, stride):
    """Pad as TensorFlow's "SAME" does, with any odd pixel after the image."""
    padding = []
    for size, span, step in zip(x.shape[2:], kernel_size, stride, strict=True):
        total = max(span - 1 - (size - 1) % step, 0)
        padding = [total // 2, total - total // 2, *padding]
    return F.pad(x, padding)
''',
    "SameConv2d": '''
class SameConv2d(nn.Conv2d):
    """A convolution with padding="same" at any stride."""

    def __init__(self, *args, stride=1, **kwargs):
        padding = "same" if stride == 1 else 0
        super().__init__(*args, stride=stride, padding=padding, **kwargs)

    def forward(self, x):
        if self.padding != "same":
            x = pad_same(x, self.kernel_size, self.stride)
        return super().forward(x)
''',
    "resize_from_corners": '''
def resize_from_corners(x, size):
    """Bilinear as in TensorFlow 1, which places pixels by their top left corners."""
    for axis, new in enumerate(size, start=2):
        old = x.shape[axis]
        positions = torch.arange(new, device=x.device) * (old / new)
        low = positions.long()
        high = (low + 1).clamp(max=old - 1)
        share = (positions - low).reshape(-1, *[1] * (3 - axis))
        x = torch.lerp(x.index_select(axis, low), x.index_select(axis, high), share)
    return x
''',
    "top_k": '''
def top_k(x, k):
    """Unlike in `torch.topk`, the first of equal values wins."""
    values, indices = x.sort(descending=True, stable=True)
    return values[..., :k], indices[..., :k]
''',
    "non_max_suppression": '''
def non_max_suppression(boxes, scores, limit, max_overlap, min_score):
    """The positions of the boxes to keep, best first."""
    order = scores.argsort(descending=True, stable=True)
    order = order[scores[order] > min_score]
    areas = (boxes[:, 2:] - boxes[:, :2]).prod(1)
    kept = order[:0]
    while len(order) and len(kept) < limit:
        best, order = order[:1], order[1:]
        kept = torch.cat([kept, best])
        low = torch.maximum(boxes[best, :2], boxes[order, :2])
        high = torch.minimum(boxes[best, 2:], boxes[order, 2:])
        shared = (high - low).clamp(min=0).prod(1)
        overlap = shared / (areas[best] + areas[order] - shared)
        order = order[~(overlap > max_overlap)]
    return kept
''',
}
"""Each stands after those that it calls."""
