"""The default engine, and the one that steps in when another fails."""

from engines.base import ContextEngine
from engines.contract import EngineInfo


class Legacy(ContextEngine):
    """One summary, then the recent messages: the window as it is, compacted by the runtime."""

    info = EngineInfo(id="legacy", name="Legacy")
