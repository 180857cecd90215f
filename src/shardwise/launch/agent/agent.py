"""Takes one host's ranks through the rounds of a job, as torchrun's agent does. It also notices a silent host."""

import os
import signal
import time
from collections.abc import Callable
from contextlib import nullcontext, suppress

from torch.distributed.elastic.rendezvous import RendezvousError, RendezvousGracefulExitError, RendezvousTimeoutError

from shardwise.launch.agent.orders import Orders, Outcome
from shardwise.launch.agent.processes import SECONDS_TO_END, RankProcesses
from shardwise.launch.agent.rendezvous import NoRendezvous, Rendezvous
from shardwise.launch.agent.round import Round
from shardwise.launch.failure import MISTAKE, describe_exit

_POLL_SECONDS = 0.05
_BEAT_SECONDS = 0.5


class Agent:
    """`on_round` gets each round's number, ranks and hosts, and why the last one ended."""

    def __init__(
        self,
        orders: Orders,
        scratch: str = "",
        on_round: Callable[[int, int, int, str], None] = lambda *_: None,
        on_poll: Callable[[], None] = lambda: None,
    ) -> None:
        self.ranks = RankProcesses(orders, scratch)
        self._orders, self._on_round, self._on_poll, self._stopping = orders, on_round, on_poll, 0

    def run(self) -> Outcome:
        """However it ends, no rank is left running."""
        host, rendezvous = self._orders.host, None
        try:
            outcome = self._run_rounds(rendezvous := Rendezvous(self._orders))
            if not self._stopping:  # one host's stop leaves an elastic job to the others
                rendezvous.close()
        except NoRendezvous as error:
            outcome = error.outcome
        except RendezvousGracefulExitError:
            outcome = Outcome(0, f"{host} stood by, and was not needed.", apart=True)
        except RendezvousTimeoutError:
            outcome = Outcome(
                1, "too few hosts remain. Bring some back, or lower --min_elastic_nodes, and start again."
            )
        except (RendezvousError, RuntimeError) as error:
            detail = str(error).partition("\n")[0][:300]
            outcome = Outcome(1, f"{host} lost touch with the first host, or one never came. ({detail})", apart=True)
        if rendezvous is not None:
            rendezvous.linger()
        return outcome

    def stop(self, number: int) -> bool:
        """From any thread. Passes a signal on to the ranks, once, and returns whether there are any."""
        first, self._stopping = not self._stopping, self._stopping or number
        return self.ranks.send_signal(number if first else 0)

    def _run_rounds(self, rendezvous: Rendezvous) -> Outcome:
        orders, number, restarts, cause = self._orders, 0, 0, ""
        defaults = {"TORCH_NCCL_ASYNC_ERROR_HANDLING": "1", "GLOO_SOCKET_IFNAME": rendezvous.interface}
        while not self._stopping:
            this = rendezvous.next_round()
            self._on_round(number, this.ranks, this.hosts, cause)
            variables = {**defaults, **os.environ, **orders.variables, **this.variables}
            variables["TORCHELASTIC_RESTART_COUNT"] = restarts
            try:
                self.ranks.start(this.first_rank, {k: str(v) for k, v in variables.items() if v is not None})
                outcome = self._watch(this, rendezvous)
            finally:
                self.ranks.dismiss(SECONDS_TO_END)  # after another host's failure there is nothing to save
            # Another attempt would only repeat a mistake.
            if outcome and (outcome.status in (0, MISTAKE) or restarts == orders.max_restarts):
                return outcome
            number, restarts = number + 1, restarts + bool(outcome)
            cause = outcome.message if outcome else "a host has joined."
        name = signal.Signals(self._stopping).name
        return Outcome(128 + self._stopping, f"the ranks on {orders.host} were stopped by {name}.")

    def _watch(self, this: Round, rendezvous: Rendezvous) -> Outcome | None:
        """None if the ranks have ended on a signal, or must start again with a new host."""
        beaten_at = 0.0
        while True:
            time.sleep(_POLL_SECONDS)
            done = self.ranks.poll()
            if failed := bool(self.ranks.failures):
                self.ranks.dismiss(self._orders.grace_seconds)
            self._on_poll()
            if self._stopping and (done or failed):
                return None
            if failed:
                return self._blame(this)
            if done or time.monotonic() - beaten_at > _BEAT_SECONDS:
                beaten_at = time.monotonic()
                if self._stopping:  # the ranks may be saving, and must not be taken for lost
                    with suppress(RuntimeError):
                        this.beat(done=False)
                elif (outcome := this.beat(done)) or rendezvous.has_newcomers():
                    return outcome

    def _blame(self, this: Round) -> Outcome:
        host, advice = self._orders.host, "See `shardwise plan`."
        ends = [
            Outcome(code if code > 0 else 128 - code, f"rank {rank} on {host} {describe_exit(code, advice)}")
            for rank, code in self.ranks.failures.items()
        ]
        outcome = min(ends, key=lambda end: end.doubt)
        with suppress(RuntimeError) if self._orders.elastic is None else nullcontext():  # its store may be gone
            outcome = this.fail(outcome)
        return outcome
