import threading

import torch

import torchconv


def test_an_entry_describes_the_users_pass():
    x, w = torch.randn(2, 4, 5), torch.randn(4, 3, 3)
    with torchconv.record() as calls:
        torchconv.conv_transpose1d(x, w, stride=2, algorithm="aten")
    [call] = calls
    assert (call.direction, call.algorithm, call.backend) == ("forward", "aten", "aten")
    assert (call.input_shape, call.weight_shape) == ((2, 4, 5), (4, 3, 3))
    assert (call.output_shape, call.stride, call.transposed) == ((2, 3, 11), (2,), True)
    assert (call.layout, call.precision, call.workspace_bytes) == ("nchw", "float32", None)


def test_follows_a_forward_into_its_backward_with_its_options(device):
    layer, x = torchconv.Conv2d(4, 4, 3, device=device), torch.randn(2, 4, 6, 6, device=device)
    unrecorded = layer(x)
    with torchconv.record() as calls, torchconv.options(layout="nhwc", search="heuristic"):
        recorded = layer(x.requires_grad_())
    (recorded + unrecorded).sum().backward()
    assert [call.direction for call in calls] == ["forward", "grad_input", "grad_weight"]
    assert {call.layout for call in calls} == {"nhwc"}


def test_nests_and_leaves_other_threads_out():
    def convolve():
        torchconv.conv1d(torch.ones(1, 1, 4), torch.ones(1, 1, 2))

    with torchconv.record() as outer:
        convolve()
        with torchconv.record() as inner:
            convolve()
            thread = threading.Thread(target=convolve)
            thread.start()
            thread.join()
    convolve()
    assert (len(outer), len(inner)) == (2, 1)
