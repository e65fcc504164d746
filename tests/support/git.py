from support.servers import call

_SETTINGS = (
    "user.name=test",
    "user.email=test@example.org",
    "commit.gpgsign=0",
    "protocol.file.allow=always",
)


def git(folder, *arguments):
    return call("git", "-C", folder, *(part for setting in _SETTINGS for part in ("-c", setting)), *arguments)


def commit_all(folder):
    """Returns the commit."""
    for arguments in (["init", "--initial-branch=main"], ["add", "."], ["commit", "-m", "test"]):
        git(folder, *arguments)
    return git(folder, "rev-parse", "HEAD").strip()
