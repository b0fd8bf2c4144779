"""The command that looks for credentials in what is stored."""

from typing import TYPE_CHECKING

import click

from transcript_admin.cli.commands.removal import may_remain
from transcript_admin.cli.errors import Exit, Failure, unconfirmed
from transcript_admin.cli.options import destructive, one_scope, prefix_option, shared_options
from transcript_admin.cli.output import print_json, table, wants_json
from transcript_admin.cli.stores import changing, key_argument
from transcript_admin.text import counted, safe_line

if TYPE_CHECKING:
    from transcript import Secret, Store, Unreached

_NAMED = 3  # conversations in a row of the table


@click.command()
@key_argument(required=False)
@prefix_option
@click.option("--kind", multiple=True, help="Only secrets of this kind. It may be repeated.")
@click.option("--erase", is_flag=True, help="Erase each from that scope and its forks, for good.")
@destructive
@shared_options
def scan(
    key: str | None, prefix: str, kind: tuple[str, ...], erase: bool, yes: bool, dry_run: bool
) -> None:
    """List likely secrets, masked, and erase them on request.

    It needs the secrets extra, and sends nothing anywhere. It exits with 6 if any is left.
    """
    one_scope(key, prefix)
    if yes and not erase:
        raise Failure("--yes has nothing to confirm. Add --erase, or leave it out.", Exit.USAGE)
    really = yes and not dry_run

    async def job(store: "Store") -> "tuple[list[Secret], list[Unreached]]":
        found = await store.scan(key, prefix=prefix)
        found = [each for each in found if not kind or each.kind in kind]
        return found, await _erased(store, found, key, prefix) if really else []

    secrets, unreached = changing(job, really=really)
    if wants_json():
        listed, left = ([each.to_json() for each in some] for some in (secrets, unreached))
        print_json({"secrets": listed, "erased": really, "unreached": left})
    elif secrets:
        table(["Kind", "Begins", "In", "Conversations"], map(_row, secrets))
        verb = "Erased" if really else "Would erase" if erase else "Found"
        click.echo(f"\n{verb} {counted(len(secrets), 'likely secret')}.")
        for each in unreached:
            click.echo(f"- {safe_line(each.advice)}")
    else:
        click.echo(f"Found no likely secret{' of that kind' if kind else ''}.")
    if secrets and not erase:
        raise Failure("Revoke what is real, then add --erase --yes.", Exit.PROBLEMS)
    if secrets and not (yes or dry_run):
        raise unconfirmed()
    if may_remain(unreached):
        raise Failure("Some of it remains in the store, as reported.", Exit.PROBLEMS)


async def _erased(
    store: "Store", secrets: "list[Secret]", key: str | None, prefix: str
) -> "list[Unreached]":
    """The longest first, since one may hold another."""
    from transcript import InvalidInput, Unreached, redact_secrets

    left: dict[str, str] = {}
    for each in sorted(secrets, key=lambda each: -len(each.text)):
        try:
            done = await store.erase(
                text=each.text,
                conversation=key,
                prefix=prefix or None,
                everywhere=not (key or prefix),
            )
        except InvalidInput as error:
            left[f"The {each.kind} {each.masked} stays. {error}"] = "refused"
        else:
            left |= {redact_secrets(one.advice): one.reason for one in done.unreached}
    return [Unreached(reason, advice) for advice, reason in left.items()]


def _row(secret: "Secret") -> tuple[str, ...]:
    keys, more = secret.conversations[:_NAMED], len(secret.conversations) - _NAMED
    where = ", ".join(f"{what} ({count})" for what, count in secret.records.items())
    return secret.kind, secret.masked, where, ", ".join(keys) + f" and {more} more" * (more > 0)
