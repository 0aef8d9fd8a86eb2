"""The `oauth` key of a server."""

import re
from typing import Literal, Self
from urllib.parse import urlsplit

from pydantic import Field, model_validator

from doorkeep.config.base import HttpUrl, Section
from doorkeep.config.rules import Names


class OAuth(Section):
    grant: Literal["authorization_code", "client_credentials"] = "authorization_code"
    client_id: str | None = None
    client_secret: str | None = Field(default=None, repr=False)
    issuer: HttpUrl | None = None
    redirect_uri: HttpUrl | None = None
    client_metadata_url: HttpUrl | None = None
    scopes: Names = []

    @model_validator(mode="after")
    def _validate_key_combination(self) -> Self:
        if self.grant == "client_credentials" and not self.client_secret:
            raise ValueError("`grant: client_credentials` needs `client_id` and `client_secret`")
        if (self.client_secret or self.redirect_uri) and not self.client_id:
            raise ValueError("`client_secret` and `redirect_uri` belong to a registered client; set its `client_id`")
        if self.redirect_uri and not re.match(r"http://(127\.0\.0\.1|localhost|\[::1\]):\d+(/|$)", self.redirect_uri):
            raise ValueError(
                "`redirect_uri` must be on this machine and have a port, as in http://127.0.0.1:8765/callback"
            )
        if self.client_metadata_url and urlsplit(self.client_metadata_url).scheme != "https":
            raise ValueError("`client_metadata_url` must start with https://")
        return self
