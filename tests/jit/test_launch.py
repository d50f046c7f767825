import pytest
import torch

from torchconv.backends import transfer
from torchconv.problem import Operand

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize(
    ("operands", "message"),
    [
        (lambda source, target: (source, None, None, None), "more tensors"),
        (lambda source, target: (source, source, None, target), "fewer tensors"),
        (lambda source, target: (source.data_ptr(), None, None, target), "a tensor, not int"),
    ],
)
def test_a_launch_with_other_operands_is_refused(operands, message):
    source, target = torch.ones(2, 8, 4, device="cuda"), torch.zeros(2, 8, 4, device="cuda")
    launch = transfer.prepare(source.device, Operand.of(source), Operand.of(target))
    with pytest.raises(TypeError, match=message):
        launch(*operands(source, target))
    assert not target.any()
    launch(source, None, None, target)
    assert target.all()
