"""`p.grad` between backward passes: a stand-in of the reduced gradient, which a script may also drop or replace."""

from collections.abc import Callable, Sequence

from torch import Tensor
from torch.utils.hooks import RemovableHandle

from shardwise.comm import Mesh
from shardwise.torch_internals import accumulation_hooks, after_backward, plain_subclasses
from shardwise.train.offload.offloader import Offloader
from shardwise.train.zero.access.mirrors import Mirrors
from shardwise.train.zero.access.sources import GradientSource
from shardwise.train.zero.access.tensors import StandIn, Whole, link_of
from shardwise.train.zero.params import ShardedParam
from shardwise.train.zero.reduce_scatter import GradReducer, Notifier, has_users


class ShownGradients:
    """Construct it before the units are numbered: then its census is served after their reductions."""

    def __init__(
        self, params: Sequence[ShardedParam], mesh: Mesh, mirrors: Mirrors, share_of_pass: Callable[[], float]
    ) -> None:
        self._share_of_pass = share_of_pass
        self._params, self._mesh, self._mirrors = params, mesh, mirrors
        self._number = mesh.lockstep.register(reduce=self._take_census)
        self._shown: dict[ShardedParam, StandIn] = {}  # the parameters that have a gradient on any rank
        self._elsewhere: set[ShardedParam] = set()
        self._hidden = False  # during a backward pass, autograd needs `p.grad` for itself
        self._put_back: dict[ShardedParam, float] = {}  # sums that lie whole in `p.grad` for a pass, and its share
        self._sources: dict[ShardedParam, GradientSource] = {}
        self._is_on = False  # an engine with no optimizer leaves each rank's own gradient in `p.grad`
        self._hooks: dict[ShardedParam, list[RemovableHandle]] = {}

    def start(self, gradients: GradReducer, offloader: Offloader, train: Callable[[list[ShardedParam]], None]) -> None:
        self._gradients, gradients.on_clear, self._is_on = gradients, self._forget, True
        self._sources = {
            sharded: GradientSource(sharded, self._mesh, offloader, gradients, train) for sharded in self._params
        }
        self._mirrors.sources.update((source.key, source) for source in self._sources.values())
        self.show()

    def __contains__(self, sharded: ShardedParam) -> bool:
        return sharded in self._shown

    def remove(self) -> None:
        self._is_on = False
        self._forget()
        while self._hooks:
            for handle in self._hooks.popitem()[1]:
                handle.remove()

    def collect(self) -> None:
        """At the end of a backward pass, before the ranks leave it. Finds out which weights have a gradient."""
        if not self._is_on:
            return
        if self._hidden:
            self._take_untrained()
        gradients = self._gradients
        with plain_subclasses():
            wanted = [sharded for sharded in self._params if sharded.param.requires_grad]
        if gradients.fresh and not all(sharded in self._shown or gradients.has_own(sharded) for sharded in wanted):
            self._mesh.lockstep.reduce(self._number)

    def barrier(self) -> None:
        """A rank that has skipped a backward pass takes part in it here, and then sees its gradients too."""
        self.reconcile()
        self._mesh.barrier("barrier")
        if self._is_on:
            self._mesh.lockstep.reduce(self._number)
            self.show()

    def show(self) -> None:
        """Puts the stand-ins into `p.grad`."""
        if not self._is_on:
            return
        while self._put_back:  # those that the pass did not reach
            self._gradients.take(*self._put_back.popitem())
        with plain_subclasses():
            for sharded in self._params:
                if sharded not in self._shown and (sharded in self._elsewhere or self._gradients.has_own(sharded)):
                    self._shown[sharded] = StandIn.of(self._sources[sharded], self._mirrors)
                if sharded in self._shown:
                    sharded.param.grad = self._shown[sharded]
                if sharded not in self._hooks and sharded.param.requires_grad:
                    hook = Notifier(self, ShownGradients.make_way)
                    self._hooks[sharded] = [leaf.register_hook(hook) for leaf in sharded.leaves]
        self._hidden = False

    def hide(self, share: float) -> None:
        """Before a backward pass, of whose gradients this share will count."""
        self.reconcile()
        if self._is_on:
            self._gradients.hook_last()
        self.outdate(list(self._shown))  # the pass may add to them with no reduction
        with plain_subclasses():
            hooked = [sharded for sharded in self._shown if has_users(accumulation_hooks(sharded.param))]
            for sharded in self._shown:
                sharded.param.grad = None
        self._hidden = True
        for sharded in sorted(hooked, key=lambda sharded: sharded.name):  # such a hook is to see the sum so far
            sharded.param.grad = self._shown[sharded] * (self._share_of_a_sum(sharded) / share)
            self._gradients.discard(sharded)
            self.outdate([sharded])
            self._put_back[sharded] = share

    def make_way(self) -> None:
        """From inside a backward pass that this engine did not start."""
        if self._is_on and not self._hidden:
            self.hide(self._share_of_pass())
            after_backward(self._end_pass)  # it may be `autograd.grad`'s

    def add(self, sharded: ShardedParam) -> None:
        """Its shards were written."""
        self.outdate([sharded])
        self.show()

    def outdate(self, params: Sequence[ShardedParam]) -> None:
        self._mirrors.outdate(self._sources[sharded] for sharded in params)

    def reconcile(self) -> None:
        """Carries out what the script has done to `p.grad`: `None` drops a gradient, and a tensor replaces it."""
        if not self._is_on:
            return
        gradients = self._gradients
        if self._hidden:
            self.show()  # after a pass that raised
        self._mirrors.keep_edits(self._sources[sharded] for sharded in self._shown)
        with plain_subclasses():
            found = [(sharded, sharded.param.grad) for sharded in self._params]
        changed = [(sharded, grad) for sharded, grad in found if not _is_same(grad, self._shown.get(sharded))]
        # With no backward pass, an assigned gradient stands in for one's: it comes from `autograd.grad`.
        is_finished = gradients.has_had_a_pass
        # All are read before any is dropped, since one may be another's old gradient.
        for sharded, grad in [(sharded, None if grad is None else grad.detach().clone()) for sharded, grad in changed]:
            if sharded not in self._shown:
                sharded.param.grad = grad
                gradients.take(sharded, self._share_of_a_sum(sharded) if is_finished else 1.0)
            elif grad is not None or not gradients.is_between_micro_batches:
                self._drop(sharded)
                gradients.discard(sharded)
                sharded.param.grad = grad
                gradients.take(sharded, self._share_of_a_sum(sharded))
        if changed:
            self.show()

    def _take_census(self, _: int) -> None:
        anywhere = self._mesh.on_any_rank([self._gradients.has_own(sharded) for sharded in self._params])
        self._elsewhere = {sharded for sharded, has_one in zip(self._params, anywhere, strict=True) if has_one}

    def _end_pass(self) -> None:
        if self._hidden:
            self._take_untrained()
            self.show()

    def _take_untrained(self) -> None:
        """They have no hook that would, since they are in no optimizer or were frozen until now."""
        for sharded in self._params:
            if not sharded.trained:
                self._gradients.take(sharded, self._share_of_pass())

    def _share_of_a_sum(self, sharded: ShardedParam) -> float:
        """What each rank adds of a finished gradient, for the reduction to give it back."""
        return self._gradients.loss_scale / (self._gradients.scale(sharded.groups) * sharded.groups.summed_over)

    def _drop(self, sharded: ShardedParam) -> None:
        del self._shown[sharded]
        self._elsewhere.discard(sharded)
        self._sources[sharded].generation += 1
        self._mirrors.forget(self._sources[sharded])

    def _forget(self) -> None:
        with plain_subclasses():
            for sharded in list(self._shown):
                self._drop(sharded)
                sharded.param.grad = None
        self._elsewhere, self._put_back, self._hidden = set(), {}, False


def _is_same(grad: Tensor | None, shown: StandIn | None) -> bool:
    if grad is shown or not (isinstance(grad, StandIn) and isinstance(shown, Whole)):
        return grad is shown
    return link_of(grad)[1:] == link_of(shown)[1:]
