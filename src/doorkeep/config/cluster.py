"""The `cluster` key."""

import re
from typing import Annotated

from pydantic import Field, PositiveInt, StringConstraints, field_validator

from doorkeep.config.base import HeaderText, Section

TemporalName = Annotated[str, StringConstraints(min_length=1, max_length=200)]


class Cluster(Section):
    database: str
    password: str | None = Field(default=None, repr=False)
    temporal: str
    api_key: HeaderText | None = Field(default=None, repr=False)
    tls: bool | None = None  # If unset, TLS is enabled when `api_key` is set.
    namespace: TemporalName = "default"
    task_queue: TemporalName = "doorkeep"
    runs_per_worker: PositiveInt = 20
    takeover_after: float = Field(default=30, ge=1, le=3600)

    @field_validator("database")
    @classmethod
    def _validate_database_url(cls, address: str) -> str:
        if not re.match(r"postgres(ql)?://", address) or not address.isprintable():
            raise ValueError("expected an address like postgresql://USER@HOST:5432/DATABASE")
        # `address` is displayed in the consent prompt, and libpq includes fragments of it in its errors.
        if re.search(r"://[^@]*:.*@|password=", address):
            raise ValueError("remove the password from the URL, and set it with `password: ${NAME}`")
        return address

    @field_validator("temporal")
    @classmethod
    def _validate_temporal_address(cls, address: str) -> str:
        if not re.fullmatch(r"([\w.-]+|\[[\da-fA-F:]+\]):\d{1,5}", address, re.ASCII):
            raise ValueError("expected HOST:PORT, like 127.0.0.1:7233")
        return address
