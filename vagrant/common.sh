# shellcheck shell=bash
# What the scripts of this directory share.

PATH=$PATH:/usr/sbin:/sbin
cache=${XDG_CACHE_HOME:-$HOME/.cache}/xfab/vm

die() {
	echo "${0##*/}: $*" >&2
	exit 1
}

# need THING:PACKAGE... names every missing program or file at once, with the
# command that installs them.
need() {
	local pair thing missing=() packages=()
	for pair; do
		thing=${pair%:*}
		if [[ $thing == /* && -e $thing ]] || command -v "$thing" >/dev/null; then
			continue
		fi
		missing+=("$thing")
		packages+=("${pair##*:}")
	done
	((${#missing[@]} == 0)) || die "missing ${missing[*]}; run: sudo apt-get install ${packages[*]}"
}

need_amd64() {
	[[ $(uname -sm) == "Linux x86_64" ]] || die "the guests run this host's own binaries, so it must be x86-64 Linux, not $(uname -sm)"
}

# debian_mirror prints the mirror that this host's apt takes Debian from.
debian_mirror() {
	# shellcheck disable=SC2016 # apt expands it
	local mirror=${XFAB_VM_MIRROR:-$(apt-get indextargets --format '$(REPO_URI)' 'Label: Debian' | head -n 1)}
	[[ $mirror ]] || die "apt knows no Debian mirror here; run: sudo apt-get update, or set XFAB_VM_MIRROR to a mirror's URL"
	echo "${mirror%/}"
}

# initramfs KERNEL_DIR INIT MODULE... prints an initramfs that holds busybox,
# the script INIT, and the modules, which /modules lists in loading order.
initramfs() (
	local kernel=$1 init=$2 root module
	shift 2
	need busybox:busybox-static cpio:cpio modprobe:kmod
	! ldd "$(command -v busybox)" &>/dev/null || die "this busybox is not static; run: sudo apt-get install busybox-static"
	root=$(mktemp -d)
	trap 'rm -rf "$root"' EXIT
	install -D "$(command -v busybox)" "$root/bin/busybox"
	install "$init" "$root/init"
	modprobe -C /dev/null -d "$kernel" -S "$(ls "$kernel/lib/modules")" --show-depends -a "$@" |
		awk '$1 == "insmod" && !seen[$2]++ { print $2 }' |
		while read -r module; do
			cp "$module" "$root"
			echo "/${module##*/}" >>"$root/modules"
		done
	cd "$root" && find . | cpio --quiet -o -H newc -R 0:0
)

# accelerator prints kvm where the processor and this user can have it, else
# tcg, which is QEMU's software emulation.
accelerator() {
	case ${XFAB_VM_ACCEL:-auto} in
	kvm | tcg) echo "$XFAB_VM_ACCEL" ;;
	auto) if [[ -w /dev/kvm ]] && grep -qwE 'vmx|svm' /proc/cpuinfo; then echo kvm; else echo tcg; fi ;;
	*) die "XFAB_VM_ACCEL is \"$XFAB_VM_ACCEL\"; choose auto, kvm or tcg" ;;
	esac
}
