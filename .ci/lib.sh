# shellcheck shell=bash
# Shared by the CI steps, which start in the root of the checkout.

set -euo pipefail

# With -trimpath, tests and vet share their compiled packages with make. The compiler,
# vet and the linker take a quarter less time without a garbage collector, for the same output.
export GOFLAGS="-trimpath '-toolexec=env GOGC=off GOMEMLIMIT=1GiB GOMAXPROCS=1'"

# die MESSAGE: fail the step.
die() {
	echo "${0##*/}: $*" >&2
	exit 1
}

# need PACKAGE...: install those Debian packages that are missing. 00-prepare
# installs at once all that the steps name at the start of a line.
need() {
	local package missing=()
	for package; do
		[ "$(dpkg-query -W -f '${db:Status-Status}' "$package" 2>/dev/null)" = installed ] || missing+=("$package")
	done
	[ ${#missing[@]} -gt 0 ] || return 0
	echo "installing ${missing[*]}"
	local apt=(flock /run/lock/xfab-ci-apt env DEBIAN_FRONTEND=noninteractive apt-get -qq -o DPkg::Lock::Timeout=300 -o DPkg::Options::=--force-unsafe-io)
	"${apt[@]}" update
	"${apt[@]}" install -y --no-install-recommends "${missing[@]}" >/dev/null
}

# need_headers: install what the cgo back ends are compiled against.
headers=(libibverbs-dev librdmacm-dev libfabric-dev)
need_headers() {
	need "${headers[@]}"
}

# go_tests FLAGS PACKAGE...: run "go test -v" with the flags, which are one word. Step
# 20-build has vetted. A package whose tests fill the machine runs alone, and the others,
# which mostly wait, two at a time.
go_tests() {
	local flags=$1 packages package status=0 alone=() paired=()
	shift
	packages=$(go list "$@") || return
	for package in $packages; do
		case $package in
		*/fabric/test/conformance | */fabric/test/faults) alone+=("$package") ;;
		*/fabric/test/networks) paired=("$package" "${paired[@]}") ;; # the longest goes first
		*) paired+=("$package") ;;
		esac
	done
	# shellcheck disable=SC2086 # several flags
	go test -v -count=1 -vet=off -p 2 $flags "${paired[@]}" || status=1
	# shellcheck disable=SC2086
	go test -v -count=1 -vet=off -p 1 $flags "${alone[@]}" || status=1
	return $status
}

# checked_tests COMMAND...: run a command that prints "go test -v" output. Show
# all of it if it fails and the packages' verdicts otherwise, and fail if a test
# skipped for want of privilege.
checked_tests() {
	local log status=0
	log=$(mktemp)
	XFAB_REQUIRE_ROOT=1 "$@" >"$log" 2>&1 || status=$?
	if [ $status != 0 ]; then
		grep -Ev '^ *(=== (RUN|PAUSE|CONT)|--- PASS)' "$log" || true
	else
		grep -E '^(ok| *--- SKIP)' "$log" || true
	fi
	# A test's last line of output before its SKIP is its reason.
	if awk '/^=== (RUN|NAME|CONT)/ { test = $3 } /^ +[^ ]+\.go:[0-9]+: / { said[test] = $0 }
		/^ *--- SKIP/ && tolower(said[$3]) ~ /(needs?|requires?|not|as) root|privilege|cap_[a-z]|not permitted/ { print $3 ":" said[$3]; found = 1 }
		END { exit !found }' "$log"; then
		echo "these tests skipped for want of privilege" >&2
		status=1
	fi
	echo "$(grep -c -- '--- PASS' "$log") passed, $(grep -c -- '--- FAIL' "$log") failed, $(grep -c -- '--- SKIP' "$log") skipped"
	rm -f "$log"
	return $status
}
