import pytest
import torch
from torch.utils._python_dispatch import is_in_torch_dispatch_mode

from torchconv.jit import steps
from torchconv.runtime import tape
from torchconv.runtime.tape import Allocate, Call, Free, Launch

CPU = torch.device("cpu")


def test_scratch_is_freed_after_its_last_use_and_nothing_is_launched():
    launch = steps.step(lambda *_: pytest.fail("it was launched"), "kernel")

    def function(x, absent):
        scratch = torch.empty_strided((2,), (1,))
        launch(x, absent, scratch)
        return [scratch.mul(3), None]

    program, _ = tape.write(function, [torch.ones(2), None])
    work = [step for step in program.steps if step not in (Free(0), Free(1))]
    assert work == [
        Allocate(2, (2,), (1,), torch.float32, CPU),
        Launch("kernel", [0, -1, 2], CPU),
        Call("aten::mul", "Tensor", {1: 3}, {0: 2}, [3], [(1,)]),
        Free(2),
    ]
    assert program.outputs == [3, -1]


def test_a_tape_sets_no_flag_that_other_threads_see():
    seen = []
    tape.write(lambda x: seen.append(is_in_torch_dispatch_mode()) or [x + 1], [torch.ones(2)])
    assert seen == [False]


KEPT = torch.ones(2)
UNFIT = {
    "other than tensors": lambda x: [x * x.sum().item()],
    "neither given": lambda x: [x + KEPT],
    "an offset": lambda x: [x.as_strided((1,), (1,), 1)],
    "a list": lambda x: [torch.cat([x, x])],
}


@pytest.mark.parametrize("reason", UNFIT)
def test_what_a_replay_could_get_wrong_is_refused(reason):
    with pytest.raises(tape.Unfit, match=reason):
        tape.write(UNFIT[reason], [torch.ones(2)])
    assert steps.thread.tape is None
