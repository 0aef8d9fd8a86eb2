"""Checks that the user has accepted a project's configuration file, and asks if possible."""

from dataclasses import dataclass

from doorkeep.calls import Review, Reviewer
from doorkeep.config.settings import Settings
from doorkeep.errors import NotAccepted
from doorkeep.trust.consent import describe_project, has_consent, record_consent
from doorkeep.trust.store import TrustStore


@dataclass(frozen=True)
class ProjectConsent:
    trust_store: TrustStore
    reviewer: Reviewer | None

    async def require_consent(self, settings: Settings) -> None:
        if review := await self._find_unaccepted_file(settings, self.reviewer):
            raise NotAccepted(f"{review.subject}. Review and accept it with `doorkeep trust`.")

    async def confirm_consent(self, settings: Settings, may_ask: bool) -> bool:
        return await self._find_unaccepted_file(settings, self.reviewer if may_ask else None) is None

    async def _find_unaccepted_file(self, settings: Settings, reviewer: Reviewer | None) -> Review | None:
        for layer in settings.layers:
            if has_consent(layer, self.trust_store):
                continue
            review = describe_project(layer)
            if not reviewer or not await reviewer(review):
                return review
            record_consent(layer, self.trust_store)
        return None
