"""What a user's parts must pass before a run trains them."""

from tzoo.core.notices import Notice
from tzoo.models.base import Family


def check_parts(options: Family) -> list[Notice]:
    """Refuses a part that sees later tokens, and gives a notice for each lesser leak."""
    if not options.users_parts:
        return []
    from tzoo.analysis.conformance import refuse_leaks  # built-in models are spared this import

    found = refuse_leaks(options, tolerated=("padding", "packing"))
    return [Notice("leak", "", text) for text in found]
