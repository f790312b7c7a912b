"""What one attempt's logs say."""

from msgspec import Struct


class LogFacts(Struct, kw_only=True, omit_defaults=True):
    pass
