"""The last two stages of every run. Their replies hold scores, and no tensor."""

from collections.abc import Sequence
from dataclasses import replace

from unskew.engine.messages import FINISH, PERSONALISE, Reply, Request
from unskew.engine.stages.rounds import Rounds
from unskew.engine.stages.selection import Choice, choose, validations_in
from unskew.engine.stages.stage import ClientHalf, Stage, State
from unskew.methods.contract import Method
from unskew.tensors import Tensors, weights_in


class Personalise(Stage):
    """Sites fine-tune if the method does, and validation chooses each one's model."""

    name, values, follows_rounds = PERSONALISE, frozenset({"steps"}), True

    def __init__(self, method: Method, rounds: Rounds | None) -> None:
        super().__init__(method, rounds.round if rounds else 0)
        self.rounds = rounds

    def requests(self, state: State, clients: Sequence[str]) -> list[Request]:
        def weights(client: str) -> Tensors:
            now = state.now
            return self.rounds.next_weights(now, client) if self.rounds else weights_in(now.server)

        return [self.request(state.now, client, weights(client)) for client in clients]

    def reply(self, client: ClientHalf, requests: Sequence[Request]) -> list[Reply]:
        return client.personalise(requests)

    def update(self, state: State, replies: Sequence[Reply]) -> State:
        choice = choose(validations_in(replies), self.method.doubts())
        picks = {reply.client: self.pick(choice, reply.client) for reply in replies}
        final = self.method.final_shared(state.now.server | state.final, choice.merits)
        return replace(state, choice=choice, scores=picks, final=state.final | final)

    def pick(self, choice: Choice, client: str | None) -> dict[str, int]:
        if self.method.final_head:  # it has one candidate, whoever has validated
            return {"personal_rounds": 0, "candidate": 0}
        return choice.unpack(client, self.method.personal_rounds)


class Test(Stage):
    """Each site stores its chosen model, calibrates it, and scores it and the shared one."""

    name, values, follows_rounds = FINISH, frozenset({"test"}), True

    def __init__(self, before: Personalise) -> None:
        super().__init__(before.method, before.round)
        self.before = before

    def requests(self, state: State, clients: Sequence[str]) -> list[Request]:
        earlier, shared = self.before.requests(state, list(state.scores)), state.shared
        return [each.final(**state.scores[each.client], shared=shared) for each in earlier]

    def reply(self, client: ClientHalf, requests: Sequence[Request]) -> list[Reply]:
        return [client.test(request) for request in requests]

    def update(self, state: State, replies: Sequence[Reply]) -> State:
        scores = {r.client: r.values["test"] | state.scores[r.client] for r in replies}
        return replace(state, scores=scores)

    def allows(self, request: Request) -> bool:
        last = self.round + self.method.personal_rounds
        return request.round == self.round and request.version <= last
