"""Fields that jobs, batches and responses all take."""

from typing import Annotated

from pydantic import Field

from inferq_shared.protocol.jobs import Json

WebhookUrl = Annotated[str, Field(max_length=2048)]
Metadata = Annotated[Json, Field(max_length=64)]
