#!/bin/sh
# Checks out $REFERENCE of the repository at $URL in $DIRECTORY. The last line printed names the commit.
set -eu
exec 2>&1
umask 022
export GIT_TERMINAL_PROMPT=0 GIT_ALLOW_PROTOCOL=http:https:git
if [ -n "$AUTHORIZATION" ]; then
    export GIT_CONFIG_COUNT=1 GIT_CONFIG_KEY_0="http.$SERVER.extraheader"
    export GIT_CONFIG_VALUE_0="Authorization: $AUTHORIZATION"
fi
git -c init.defaultBranch=master init --quiet "$DIRECTORY"
cd "$DIRECTORY"
git remote add origin "$URL"

# Plain file servers have no shallow fetches, and a short commit ID can only be looked up in a whole clone.
wanted=FETCH_HEAD
if ! git fetch --quiet --depth=1 origin "${REFERENCE:-HEAD}" 2>/dev/null &&
    ! git fetch --quiet origin "${REFERENCE:-HEAD}" 2>/dev/null; then
    git fetch --quiet --tags origin
    wanted=${REFERENCE:-HEAD}
fi
if ! object=$(git rev-parse --quiet --verify "$wanted^{object}"); then
    echo "it has no branch, tag or commit ${REFERENCE:-HEAD}"
    exit 1
fi
commit=$(git rev-parse "$object^{commit}")
case "$commit" in "$CHECKSUM"*) ;; *)
    case "$object" in "$CHECKSUM"*) ;; *)
        echo "its commit is $commit, not $CHECKSUM"
        exit 1
        ;;
    esac
    ;;
esac
# Tools such as `git describe` take a version from the tag.
if [ "$wanted" = FETCH_HEAD ] && cut -f 3 .git/FETCH_HEAD | grep --quiet "^tag '"; then
    git update-ref "refs/tags/${REFERENCE#refs/tags/}" "$object"
fi
git checkout --quiet --detach "$commit"
if [ -z "$SKIP_SUBMODULES" ] && [ -f .gitmodules ]; then
    git submodule --quiet update --init --recursive
fi

if [ -n "$KEEP_GIT_DIR" ]; then
    # A password in the address stays out of the template.
    git remote set-url origin "$SERVER${URL#*://*/}"
    rm -rf .git/FETCH_HEAD .git/logs
else
    find . -name .git -prune -exec rm -rf {} +
fi
echo "commit $commit"
