"""torch tensors whose memory would move or go while we use it."""

import copy
import os

import numpy as np
import pytest

from support import MIB, expose

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.one_loop

MOVES = {
    "share_memory": lambda model: model.share_memory(),
    "to a dtype": lambda model: model.to(torch.float64),
    "to a device": lambda model: model.to("meta"),
    "data": lambda model: setattr(model.weight, "data", torch.zeros(4)),
    "set_": lambda model: torch.no_grad()(model.weight.set_)(torch.zeros(4)),
    "resize_": lambda model: model.weight.data.resize_(1000),
    "free": lambda model: model.weight.untyped_storage().resize_(0),
    "swap": lambda model: torch.utils.swap_tensors(model.weight, torch.nn.Parameter(torch.ones(4))),
    "assign": lambda model: model.load_state_dict(copy.deepcopy(model.state_dict()), assign=True),
}
EXPOSED = {
    "state_dict": lambda model: model.state_dict(),
    "parameter": lambda model: {"weight": model.weight},
    "numpy view": lambda model: {"weight": model.weight.detach().numpy()[:]},
}


@pytest.mark.parametrize("what", EXPOSED)
@pytest.mark.parametrize("move", MOVES)
async def test_a_registered_model_does_not_move(pair, what, move):
    model = torch.nn.BatchNorm1d(4)
    async with pair.server.register_dict(EXPOSED[what](model), "model", access="w"):
        with pytest.raises(RuntimeError, match=r"cannot move|not resizable"):
            MOVES[move](model)
        remote = await pair.to_server.region_dict("model")
        await remote.write({"weight": torch.full((4,), 7.0)})
        assert model.weight.tolist() == [7] * 4
    if what != "numpy view" or move not in ("resize_", "free"):  # which torch forbids for good
        MOVES[move](model)


async def test_a_models_buffers_do_not_move_either(pair):
    model = torch.nn.BatchNorm1d(4, affine=False)
    expose(pair, model.running_mean)
    for move in (model.double, lambda: setattr(model, "running_mean", torch.zeros(4))):
        with pytest.raises(RuntimeError, match="cannot move"):
            move()


async def test_a_registered_model_trains_and_switches_between_copies(pair):
    model = torch.nn.Linear(4, 4)
    first, second = model.state_dict(), copy.deepcopy(model.state_dict())
    pair.server.register_dict(first, "first")
    pair.server.register_dict(second, "second")
    model.to("cpu", torch.float32)(torch.ones(4)).sum().backward()
    torch.optim.SGD(model.parameters(), lr=1).step()
    model.bias.data += 1
    copy.deepcopy(model).half()
    torch.nn.LazyLinear(2)(torch.ones(3))
    remote = await pair.to_server.region_dict("first")
    assert (await remote["bias"].read()).tolist() == model.bias.tolist()

    model.load_state_dict(second, assign=True)
    model.bias.data = first["bias"]
    with pytest.raises(RuntimeError, match="cannot move"):
        first["bias"].data = second["bias"]


async def test_a_tensor_can_be_resized_once_nothing_uses_it(pair):
    remote = expose(pair, np.arange(4, dtype=np.float32))

    async def receive(tensor):
        await pair.to_server.send(tensor)
        await pair.to_client.recv_into(tensor)

    async def register(tensor):
        async with pair.server.register(tensor):
            with pytest.raises(RuntimeError, match="not resizable"):
                tensor.resize_(1000)

    for use in (remote.read, remote.write, remote.accumulate, receive, register):
        await use(tensor := torch.arange(4.0))
        assert tensor.resize_(1000)[:4].tolist() == [0, 1, 2, 3]
        tensor.untyped_storage().resize_(0)


@pytest.mark.parametrize("to_numpy", [lambda tensor: tensor.numpy(), np.asarray])
async def test_a_numpy_view_that_was_made_meanwhile_keeps_its_memory(pair, to_numpy):
    async with pair.server.register(tensor := torch.ones(4)):
        view = to_numpy(tensor)
    for move in (lambda: tensor.resize_(MIB), tensor.share_memory_):
        with pytest.raises(RuntimeError, match=r"cannot move|not resizable"):
            move()
    assert view.tolist() == [1] * 4


async def test_the_buffer_of_an_operation_does_not_move(pair):
    pair.server.register_dict({"t": np.ones(4, np.float32)}, "model", access="rwa")
    model = await pair.to_server.region_dict("model")
    remote = model["t"]
    for start in (
        remote.read,
        remote.write,
        remote.accumulate,
        pair.to_server.send,
        lambda buffer: model.read({"t": buffer}),
    ):
        for make_buffer in (lambda tensor: tensor, lambda tensor: tensor.numpy()[:]):
            operation = start(buffer := make_buffer(tensor := torch.zeros(4)))
            with pytest.raises(RuntimeError, match="cannot move"):
                tensor.share_memory_()
            await operation
            if buffer is tensor:
                tensor.share_memory_()


async def test_a_tensor_without_its_storage_is_refused(pair):
    remote = expose(pair, torch.zeros(4, 4))
    for nbytes in (0, 60):
        views = (tensor := torch.ones(4, 4)), tensor.T
        tensor.untyped_storage().resize_(nbytes)
        for call in (remote.write, remote.read, pair.server.register):
            for view in views:
                with pytest.raises(ValueError, match="freed or shrunk"):
                    call(view)


async def test_a_shared_tensor_stays_shared_and_in_place_while_it_is_registered(pair):
    remote = expose(pair, tensor := torch.zeros(4).share_memory_())
    with pytest.raises(RuntimeError, match="not resizable"):
        tensor.resize_(1000)
    await remote.write(torch.ones(4))
    assert (tensor.is_shared(), tensor.share_memory_().tolist()) == (True, [1] * 4)


async def test_a_forked_child_may_move_its_copy(pair):
    expose(pair, tensor := torch.zeros(4))
    if not (child := os.fork()):
        try:
            tensor.share_memory_().data = torch.ones(4)
            os._exit(0)
        finally:
            os._exit(1)
    assert os.waitpid(child, 0)[1] == 0
