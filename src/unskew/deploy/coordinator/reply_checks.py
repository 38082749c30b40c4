"""What a site's reply must satisfy before a stage sees it."""

from unskew.deploy.protocol.packets import Answer, Values
from unskew.deploy.protocol.reply_schema import ReplySchema
from unskew.deploy.protocol.wire import Packet, ProtocolError, quoted
from unskew.engine.messages import PERSONALISE, Reply, Request
from unskew.tasks import TASKS


def checked_reply(
    packet: Packet, request: Request, run: str, examples: int, schema: ReplySchema
) -> Reply:
    """`examples` is the size of the training set that the site joined with."""
    answer = Answer.of(packet.body)
    if answer.run != run:
        raise ProtocolError("it belongs to another run")
    if (answer.task, answer.round) != (request.stage, request.round):
        raise ProtocolError(
            f"it is for {quoted(answer.task)} in round {answer.round}, "
            f"not {request.stage} in round {request.round}"
        )
    if answer.examples != examples:
        raise ProtocolError(f"it counts {answer.examples} examples, but joined with {examples}")
    if answer.version != schema.version_after(request.stage, request.round):
        raise ProtocolError(f"it names the wrong snapshot, {answer.version}")
    schema.check(request.stage, packet.tensors)
    parts = schema.parts(request.stage)
    for name in (name for name in packet.tensors if name in parts and parts[name].counts):
        counts = packet.tensors[name].flatten().tolist()
        if not (min(counts) >= 0 and 0 < sum(counts) <= examples):
            raise ProtocolError(f"the counts in {name} do not fit its {examples} examples")
    _check_values(answer.values, request, schema)
    return Reply(request.client, examples, answer.version, answer.values.given(), packet.tensors)


def _check_values(values: Values, request: Request, schema: ReplySchema) -> None:
    task = TASKS[schema.stages.method.task.settings.task]
    given = set(values.given()) - ({"validation"} if request.validates else set())
    for key in sorted(given ^ schema.stages.by_name[request.stage].values):
        raise ProtocolError(f"the value {key} is {'not asked for' if key in given else 'missing'}")
    if validation := values.validation:
        times = 1 + schema.stages.method.personal_rounds * (request.stage == PERSONALISE)
        if {len(validation.metric), len(validation.loss)} != {times * schema.candidates}:
            raise ProtocolError("it validates the wrong number of candidates")
        if task.has_classes and min(score or 0 for score in validation.metric) < 0:
            raise ProtocolError("a validation metric is negative")
    if test := values.test:
        for scores in filter(None, [test, test.shared]):
            if scores.metrics != {*task.stored}:
                raise ProtocolError(f"its scores are not those of {task.name}")
        if (test.confusion is None) == task.is_single_label:
            raise ProtocolError("its confusion matrix does not fit the task")
    if test and test.confusion is not None:
        sides = {len(test.confusion), *map(len, test.confusion)}
        if sides != {schema.classes} or sum(map(sum, test.confusion)) > test.test:
            raise ProtocolError("its confusion matrix does not fit its test data")
