"""The sites' replies, taken from the SuperLink piece by piece.

Flower's own way waits for each reply that is announced, for minutes if its upload broke off, and
hears no other site meanwhile.
"""

from collections.abc import Collection
from dataclasses import dataclass, field

from flwr.app import Message
from flwr.common.constant import SUPERLINK_NODE_ID
from flwr.proto.message_pb2 import ConfirmMessageReceivedRequest, ObjectTree, PullObjectRequest
from flwr.proto.node_pb2 import Node
from flwr.proto.runtime_pb2 import PullAppMessagesRequest
from flwr.supercore.inflatable.inflatable_object import iterate_object_tree
from flwr.supercore.inflatable.inflatable_utils import inflate_object_from_contents
from flwr.supercore.runtime import RuntimeHttpClient

from unskew.deploy.flower.runtime import unwrap


@dataclass
class _Reply:
    tree: ObjectTree
    pieces: dict[str, bytes] = field(default_factory=dict)


class Inbox:
    def __init__(self, client: RuntimeHttpClient, run: int) -> None:
        self.client, self.run, self.node = client, run, Node(node_id=SUPERLINK_NODE_ID)
        self._arriving: dict[str, _Reply] = {}

    def collect(self, tickets: Collection[str]) -> dict[str, bytes | None]:
        """The replies that are whole, and None for those that Flower knows to be lost."""
        self._arriving = {t: reply for t, reply in self._arriving.items() if t in tickets}
        if unheard := [ticket for ticket in tickets if ticket not in self._arriving]:
            news = self.client.PullMessages(PullAppMessagesRequest(message_ids=unheard))
            for message, tree in zip(news.messages_list, news.message_object_trees, strict=True):
                self._arriving[message.metadata.reply_to_message_id] = _Reply(tree)
        answers: dict[str, bytes | None] = {}
        # The newest first: once a reply is whole, all that its site sent before has come too.
        for ticket in reversed([ticket for ticket in tickets if ticket in self._arriving]):
            try:
                if self._download(self._arriving[ticket]):
                    answers[ticket] = self._open(self._arriving[ticket])
            except ValueError:
                answers[ticket] = None
        return answers

    def _download(self, reply: _Reply) -> bool:
        """Whether every piece is here."""
        for name in (part.object_id for part in iterate_object_tree(reply.tree)):
            if name not in reply.pieces:
                request = PullObjectRequest(node=self.node, run_id=self.run, object_id=name)
                piece = self.client.PullObject(request)
                if not piece.object_found:
                    raise ValueError("the upload has lapsed")
                if not piece.object_available:
                    return False
                reply.pieces[name] = piece.object_content
        return True

    def _open(self, reply: _Reply) -> bytes | None:
        name = reply.tree.object_id
        self.client.ConfirmMessageReceived(
            ConfirmMessageReceivedRequest(node=self.node, run_id=self.run, message_object_id=name)
        )
        message = inflate_object_from_contents(name, reply.pieces)
        return unwrap(message) if isinstance(message, Message) and message.has_content() else None
