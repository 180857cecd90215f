import weakref

import pytest
import torch
from torch import nn

from shardwise.errors import UsageError
from shardwise.materialize import OnDevice, replace_data


class Tagged(nn.Parameter):
    pass


@pytest.mark.parametrize("device", ["meta", "cpu"])
def test_the_object_and_all_that_hangs_on_it_survive(device):
    with OnDevice(torch.float32, device):
        layer = nn.Linear(3, 2, bias=False)
        weight = layer.weight = Tagged(torch.ones(2, 3))
    weight.tag, calls = "mine", []
    weight.register_hook(lambda grad: grad * 2)
    weight.register_post_accumulate_grad_hook(calls.append)
    optimizer = torch.optim.SGD(layer.parameters(), lr=1.0)
    view, reference = weight[0], weakref.ref(weight)

    replace_data(weight, torch.zeros((), dtype=torch.bfloat16).expand(2, 3))
    data = torch.full((2, 3), 5.0, dtype=torch.float64)
    replace_data(weight, data)
    layer(torch.ones(3, dtype=torch.float64)).sum().backward()
    optimizer.step()

    assert layer.weight is weight is reference()
    assert (type(weight), weight.tag, view.shape) == (Tagged, "mine", (3,))
    assert [id(called) for called in calls] == [id(weight)]
    assert (data == 3).all()


def test_a_frozen_parameter_stays_frozen_and_may_hold_integers():
    weight = nn.Parameter(torch.empty(2, device="meta"), requires_grad=False)
    replace_data(weight, torch.ones(2, dtype=torch.int8))
    assert (weight.requires_grad, weight.tolist()) == (False, [1, 1])


def test_another_shape_is_refused():
    with pytest.raises(UsageError, match=r"\(2,\).*\(3,\)"):
        replace_data(nn.Parameter(torch.ones(2)), torch.ones(3))
