# Brings up each cable's interface and streams, and prints each change.
#
# Root runs this at every boot and plug. So its text is copied into the unit, and it needs nothing of
# the package, which its user may be able to change. There its lines are joined: end each command
# with a semicolon, and use no single quote or backslash. cables.py sets the capitals.

# Its arguments are a text, and the command that does what that says.
change() {
  text=$1; shift;
  if [ -n "$DRY_RUN" ]; then echo "would $text"; else echo "$text"; "$@" || failed=1; fi;
};
value() { cat "$1" 2>/dev/null; };
put() { [ "$(value "$1")" = "$2" ] || echo "$2" >"$1"; };
devices=$SYSFS/bus/thunderbolt/devices;
streams=$CONFIGFS/thunderbolt/stream;

# ---- Interfaces. An MTU that someone has chosen stays. ----

for path in "$SYSFS"/class/net/thunderbolt* "$devices"/*/net/*; do
  name=${path##*/};
  [ -z "$UNDO" ] || break;
  flags=$(value "$SYSFS/class/net/$name/flags") || continue;
  case " $seen " in *" $name "*) continue;; esac;
  seen="$seen $name";
  ipv6=/proc/sys/net/ipv6/conf/$name/disable_ipv6;
  [ "$(value "$path/mtu")" != 1500 ] ||
    change "give $name the MTU $MTU" ip link set "$name" mtu "$MTU";
  [ "$(value "$ipv6")" != 1 ] || change "give $name a link-local address" put "$ipv6" 0;
  [ $((flags & 1)) = 1 ] || change "bring $name up" ip link set "$name" up;
done;

# One that has an address of its own is in use by someone else.
for path in "$SYSFS"/class/net/thunderbolt*; do
  name=${path##*/};
  [ -n "$UNDO" ] && [ "$(value "$path/mtu")" = "$MTU" ] && [ ! -e "$path/master" ] &&
    [ -z "$(ip -o address show "$name" scope global)" ] || continue;
  change "take $name down, with the MTU 1500" ip link set "$name" down mtu 1500;
done;

# ---- Streams. One that is right is never touched, since that can hang AMD's controllers. ----

is_ours() { case " $HOPIDS " in *" ${1##*/rdma} "*) true;; *) false;; esac; };

# A stream that is open refuses every write. Its device is never opened here.
is_idle() { case " $IN_USE " in *" ${1#"$streams"/} "*) false;; esac; };

remove() {
  is_idle "$1" && echo "$RING_FRAMES" >"$1/ring_size" || return;
  rmdir "$1" 2>/dev/null || rm -r "$1";
  rmdir --ignore-fail-on-non-empty "${1%/*}";
};

settings() { for name in in_hopid out_hopid ring_size; do value "$1/$name"; done | xargs; };

# Before Linux 7.3 there is no busy_poll.
polls() { value "$1/busy_poll" || echo 0; };

make() {
  is_idle "$1" && mkdir -p "$1" && put "$1/in_hopid" "$2" &&
    put "$1/out_hopid" "$2" && put "$1/ring_size" "$RING_FRAMES" || return;
  [ "$(polls "$1")" = "$BUSY_POLL" ] || put "$1/busy_poll" "$BUSY_POLL" ||
    { echo "busy_poll needs Linux 7.3; the stream works without" >&2; false; };
};

# How many streams fit on a cable beside thunderbolt-net, which may come up at any time.
room_on() {
  domain=${1%%-*};
  cables=$(grep -lx DEVTYPE=thunderbolt_xdomain "$devices/$domain"-*/uevent | wc -l);
  rings=$OTHER_RINGS;
  if [ "$(value "$devices/domain$domain/../vendor")" = 0x8086 ]; then
    rings=$cables;
    [ "$(value "$devices/$domain-0/generation")" -ge 4 ] 2>/dev/null &&
      ls -d "$devices/$domain-0"/usb4_port* >/dev/null 2>&1 && rings=$INTEL_RINGS;
  fi;
  rings=$((rings / cables));
  case $1 in *-???*) rings=$((rings < DOCK_RINGS ? rings : DOCK_RINGS));; esac;
  echo $((rings > 0 ? rings - 1 : 0));
};

for stream in "$streams"/*-*.*/rdma*; do
  service=${stream%/*}; service=${service##*/};
  ! is_ours "$stream" || { [ -z "$UNDO" ] && grep -qsx stream "$devices/$service/key"; } ||
    change "remove the stream $service/${stream##*/}" remove "$stream";
done;

for service in "$devices"/*-*.*; do
  [ -z "$UNDO" ] && [ -d "$streams" ] && grep -qsx stream "$service/key" || continue;
  service=${service##*/}; cable=${service%.*}; others=0; taken=;
  for stream in "$streams/$service"/*; do
    [ -d "$stream" ] && ! is_ours "$stream" || continue;
    others=$((others + 1)); taken="$taken $(value "$stream/in_hopid") $(value "$stream/out_hopid")";
  done;
  room=$(room_on "$cable");
  left=${COUNT:-$(((room < MOST_STREAMS ? room : MOST_STREAMS) - others))};
  if [ "$left" -gt 0 ] && [ $((left + others)) -gt "$room" ]; then
    echo "cable $cable: these streams may leave no DMA ring for thunderbolt-net, so the hosts"
      "need another network to meet on";
  elif [ "$room$others$COUNT" = 00 ]; then
    echo "cable $cable: its one DMA ring is kept for thunderbolt-net";
  fi;
  for hopid in $HOPIDS; do
    stream=$streams/$service/rdma$hopid; verb=make; polling=;
    [ "$BUSY_POLL" = 0 ] || polling=", busy_poll";
    case "$taken " in *" $hopid "*) is_free=;; *) is_free=1;; esac;
    if [ -n "$is_free" ] && [ "$left" -gt 0 ]; then
      left=$((left - 1));
      [ ! -d "$stream" ] || verb=change;
      [ "$(settings "$stream") $(polls "$stream")" = "$hopid $hopid $RING_FRAMES $BUSY_POLL" ] ||
        change "$verb the stream $service/rdma$hopid, with HopID $hopid, $RING_FRAMES frames$polling"
          make "$stream" "$hopid";
    elif [ -d "$stream" ]; then
      change "remove the stream $service/rdma$hopid" remove "$stream";
    fi;
  done;
done;

# ---- Rules of iptables, which do not outlast a reboot. ----

# Its arguments are a text, a table, a chain, and what is done to the cluster's packets there.
rule() {
  text=$1; table=$2; chain=$3; shift 3;
  set -- "$chain" -s "$NETWORK" -d "$NETWORK" "$@";
  if iptables -w -t "$table" -C "$@" 2>/dev/null; then
    [ -z "$UNDO" ] || change "remove the rule to $text" iptables -w -t "$table" -D "$@";
  elif [ -z "$UNDO" ]; then
    [ -n "$DRY_RUN" ] || iptables -w -t "$table" -N "$chain" 2>/dev/null;
    change "$text" iptables -w -t "$table" -I "$@";
  fi;
};

if [ -n "$NETWORK" ] && command -v iptables >/dev/null; then
  if command -v dockerd >/dev/null || iptables -w -S DOCKER-USER >/dev/null 2>&1; then
    rule "let Docker forward $NETWORK" filter DOCKER-USER -j ACCEPT;
  fi;
  # Round a ring a host may see one direction of a flow alone, which firewalld drops as invalid.
  if command -v firewall-cmd >/dev/null; then
    rule "leave $NETWORK untracked where it only passes" raw PREROUTING
      -m addrtype ! --dst-type LOCAL -j CT --notrack;
  fi;
fi;

[ -z "$failed" ]
