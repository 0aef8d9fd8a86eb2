"""The grants that apply to one run, and where a new grant is stored."""

import inspect
from dataclasses import dataclass, field
from pathlib import Path

from doorkeep.calls import Approver
from doorkeep.trust.grants import Grant
from doorkeep.trust.store import TrustStore


@dataclass(frozen=True)
class ApproverGrants:
    approver: Approver  # The reference prevents another object from getting the same id.
    grants: list[Grant] = field(default_factory=list)
    bindings_by_session: dict[str, set[str]] = field(default_factory=dict)


type PrivateGrants = dict[tuple[int, ...], ApproverGrants]  # By approver identity.


@dataclass(frozen=True)
class RunGrants:
    """A grant from a run's own approver is stored in memory, and applies only to that approver's runs."""

    trust_store: TrustStore
    project: Path
    run_approver: Approver | None  # None if the run has the host's approver, or none.
    private_grants: PrivateGrants

    def get_grants(self, server: str) -> list[Grant]:
        """The store is read for each decision, so that revoking a grant takes effect in a running host."""
        grants = self.trust_store.list_server_grants(self.project, server)
        if approver_grants := self._find_approver_grants():
            grants += [grant for grant in approver_grants.grants if grant.server == server]
        return grants

    def get_session_bindings(self, session_id: str) -> set[str]:
        approver_grants = self._find_approver_grants()
        return approver_grants.bindings_by_session.get(session_id, set()) if approver_grants else set()

    async def add_grant(self, grant: Grant) -> None:
        if self.run_approver:
            self._ensure_approver_grants().grants.append(grant)
        else:
            await self.trust_store.add_grant(grant)

    def add_session_binding(self, session_id: str, binding: str) -> None:
        self._ensure_approver_grants().bindings_by_session.setdefault(session_id, set()).add(binding)

    def _find_approver_grants(self) -> ApproverGrants | None:
        return self.private_grants.get(_get_identity(self.run_approver)) if self.run_approver else None

    def _ensure_approver_grants(self) -> ApproverGrants:
        assert self.run_approver
        return self.private_grants.setdefault(_get_identity(self.run_approver), ApproverGrants(self.run_approver))


def is_same_approver(first: Approver | None, second: Approver | None) -> bool:
    return bool(first and second and _get_identity(first) == _get_identity(second))


def _get_identity(approver: Approver) -> tuple[int, ...]:
    """Equality is not used: two users' approvers may be equal dataclasses. A bound method is new at each access."""
    if inspect.ismethod(approver):
        return id(approver.__self__), id(approver.__func__)
    return (id(approver),)
