"""Weight sync: a trainer publishes its state, and each server takes the views that it needs."""

from collectives.sync.publisher import Publisher
from collectives.sync.references import Reference, concat
from collectives.sync.subscriber import Subscriber, Update

__all__ = ["Publisher", "Reference", "Subscriber", "Update", "concat"]
