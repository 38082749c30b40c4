"""What a site's reply must satisfy before the round loop sees it."""

from unskew.deploy.protocol.packets import Answer, Scores, Values
from unskew.deploy.protocol.reply_schema import ReplySchema
from unskew.deploy.protocol.wire import Packet, ProtocolError, quoted
from unskew.engine.messages import Reply, Request
from unskew.objectives import OBJECTIVES


def checked_reply(
    packet: Packet, request: Request, run: str, examples: int, schema: ReplySchema
) -> Reply:
    """`examples` is the size of the training set that the site joined with."""
    answer = Answer.of(packet.body)
    if answer.run != run:
        raise ProtocolError("it belongs to another run")
    if (answer.task, answer.round) != (request.task, request.round):
        raise ProtocolError(
            f"it is for {quoted(answer.task)} in round {answer.round}, "
            f"not {request.task} in round {request.round}"
        )
    if answer.examples != examples:
        raise ProtocolError(f"it counts {answer.examples} examples, but joined with {examples}")
    if answer.version != schema.version_after(request.task, request.round):
        raise ProtocolError(f"it names the wrong snapshot, {answer.version}")
    schema.check(request.task, packet.tensors)
    parts = schema.parts(request.task)
    for name in (name for name in packet.tensors if name in parts and parts[name].counts):
        counts = packet.tensors[name].flatten().tolist()
        if not (min(counts) >= 0 and 0 < sum(counts) <= examples):
            raise ProtocolError(f"the counts in {name} do not fit its {examples} examples")
    _check_values(answer.values, request, schema)
    return Reply(request.client, examples, answer.version, answer.values.given(), packet.tensors)


def _check_values(values: Values, request: Request, schema: ReplySchema) -> None:
    task = schema.schedule.method.task.settings.task
    given = set(values.given()) - ({"validation"} if request.validates else set())
    for key in sorted(given ^ schema.schedule.values_in_reply(request.task)):
        raise ProtocolError(f"the value {key} is {'not asked for' if key in given else 'missing'}")
    if validation := values.validation:
        stages = schema.schedule.validations(request.task)
        if {len(validation.metric), len(validation.loss)} != {stages * schema.candidates}:
            raise ProtocolError("it validates the wrong number of candidates")
        if task != "regression" and min(score or 0 for score in validation.metric) < 0:
            raise ProtocolError("a validation metric is negative")
    if test := values.test:
        for scores in filter(None, [test, test.shared]):
            if scores.model_fields_set & Scores.model_fields.keys() != {*OBJECTIVES[task].stored}:
                raise ProtocolError(f"its scores are not those of {task}")
        if (test.confusion is None) == (task == "classification"):
            raise ProtocolError("its confusion matrix does not fit the task")
    if test and test.confusion is not None:
        sides = {len(test.confusion), *map(len, test.confusion)}
        if sides != {schema.classes} or sum(map(sum, test.confusion)) > test.test:
            raise ProtocolError("its confusion matrix does not fit its test data")
