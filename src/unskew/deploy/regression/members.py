"""Each member's command in a regression."""

from dataclasses import replace
from pathlib import Path

from unskew.deploy import launch
from unskew.deploy.files.messages import Mailbox
from unskew.deploy.regression.site import Member as Member
from unskew.deploy.site.policy import Policy
from unskew.deploy.site.review import Review
from unskew.errors import InputError
from unskew.reporting.blocks import Page, Table, Topic
from unskew.reporting.output import html
from unskew.runs.storage import write_text
from unskew.workflows.regress import Regression


def take_part(member: Member, mailbox: Mailbox | None, wait: float) -> Regression:
    """Over files, it raises `Awaiting` where it can go no further."""
    member.site.describe()  # so that faulty data is refused before anything connects
    with member.kit.occupied():
        if mailbox:
            member.by_files(mailbox, wait)
        else:
            from unskew.deploy.flower.supernode import serve

            key = member.key.absolute()
            serve(member.kit, key, member.answer, lambda: bool(member.result or member.refusal))
    if not member.result:
        assert member.refusal
        raise member.refusal
    return member.result


def check(member: Member, policy: Policy) -> None:
    policy.check(member.kit.name, member.kit.hash, False)
    member.check_consent()


def write_review(path: Path, member: Member, policy: Policy) -> Review:
    kit, obstacles = member.kit, []
    try:
        check(member, policy)
    except InputError as error:
        obstacles.append(str(error))
    faults = [*launch.audit_log(kit, member.ledger).faults()]
    signature = Table("Approval", ["coordinator", "steward", "date", "signature"], [[""] * 4])
    sections = {
        "What leaves": [Topic("To the coordinator", " ".join(member.preview()))],
        "Approval": [
            Topic(
                f"Study {kit.hash}",
                f"I approve that {kit.name} takes part, among {', '.join(kit.members)}. "
                "Every site gets the results, which hold each site's counts and estimates.",
                tables=[signature],
            )
        ],
    }
    page = Page(kit.name, [member.study.options.formula], f"What {kit.name} would send")
    write_text(
        path, html(replace(page, warnings=faults + obstacles, sections=sections, has_numbers=False))
    )
    return Review(path, kit.hash, obstacles, faults)
