import numpy as np

import nbconvert_kit as nk


def test_the_example_network_reads_digits_that_it_was_not_trained_on(tmp_path):
    images = np.concatenate([sample["image"] for sample in nk.examples.digit_samples(200)])
    read = nk.load(nk.examples.digits(tmp_path)).run({"image": images})["probabilities"].argmax(1)
    assert np.mean(read == np.arange(200) % 10) > 0.9
    assert read[7] == 7  # as the tour says
