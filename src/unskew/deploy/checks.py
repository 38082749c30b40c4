"""What a site's reply must satisfy before the round loop sees it."""

from unskew.deploy.declaration import CLASS_COUNTS, Declaration
from unskew.deploy.protocol import Answer, Values
from unskew.deploy.wire import Objection, Packet, quoted
from unskew.engine.messages import Reply, Request

_VALUES = {
    "greet": set(),
    "train": {"losses", "steps"},
    "validate": set(),
    "personalise": {"steps"},
    "finish": {"test"},
}


def checked_reply(
    packet: Packet, request: Request, run: str, examples: int, declaration: Declaration
) -> Reply:
    """`examples` is the size of the training set that the site joined with."""
    answer = Answer.of(packet.body)
    if answer.run != run:
        raise Objection("it belongs to another run")
    if (answer.task, answer.round) != (request.task, request.round):
        raise Objection(
            f"it is for {quoted(answer.task)} in round {answer.round}, "
            f"not {request.task} in round {request.round}"
        )
    if answer.examples != examples:
        raise Objection(f"it counts {answer.examples} examples, but joined with {examples}")
    if answer.version != declaration.version_after(request.task, request.round):
        raise Objection(f"it names the wrong snapshot, {answer.version}")
    declaration.check(request.task, packet.tensors)
    counts = packet.tensors.get(CLASS_COUNTS)
    if counts is not None and not 0 < sum(counts.tolist()) <= examples:
        raise Objection(f"its class counts do not fit its {examples} examples")
    _check_values(answer.values, request, declaration)
    return Reply(request.client, examples, answer.version, answer.values.given(), packet.tensors)


def _check_values(values: Values, request: Request, declaration: Declaration) -> None:
    validates = request.validate or request.task in ("validate", "personalise")
    given = set(values.given()) - ({"validation"} if validates else set())
    for key in sorted(given ^ _VALUES[request.task]):
        raise Objection(f"the value {key} is {'not asked for' if key in given else 'missing'}")
    if validation := values.validation:
        stages = declaration.personal_rounds + 1 if request.task == "personalise" else 1
        if {len(validation.metric), len(validation.loss)} != {stages * declaration.candidates}:
            raise Objection("it validates the wrong number of candidates")
    if test := values.test:
        sides = {len(test.confusion), *map(len, test.confusion)}
        if sides != {declaration.classes} or sum(map(sum, test.confusion)) > test.test:
            raise Objection("its confusion matrix does not fit its test data")
