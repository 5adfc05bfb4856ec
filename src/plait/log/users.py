"""What an edit does to the users."""

from msgspec.structs import replace

from plait.errors import Conflict, NotFound, TooLarge
from plait.log.state import State
from plait.wire.users import MAX_USERS, User, UserEdit


def apply(state: State, edit: UserEdit) -> bool:
    if state.users_version == edit.version:
        return True
    if state.users_version != edit.after:
        raise Conflict("the users have been changed meanwhile")
    user = state.users.get(edit.name)
    if user is None:
        if edit.verifiers is None or edit.grants is None:
            raise NotFound(f"there is no user {edit.name!r}")
        if len(state.users) >= MAX_USERS:
            raise TooLarge(f"there are already {MAX_USERS} users, which is the limit")
        state.users[edit.name] = User(edit.name, edit.verifiers, edit.grants)
    elif edit.verifiers is None and edit.grants is None:
        del state.users[edit.name]
    else:
        grants = user.grants if edit.grants is None else edit.grants
        state.users[edit.name] = replace(user, verifiers=edit.verifiers or user.verifiers, grants=grants)
    state.users_version = edit.version
    return True
