"""A stream as the driver runs it, which judges every frame that is sent."""

import errno
from collections import deque
from pathlib import Path

from aiotbrdma._rails.stream_device import Ends, Place, device_error

CLOSE = object()
CLOSING_SECONDS = 0.5


class End:
    def __init__(self):
        self.user = None
        self.has_paths = self.has_met_peer = self.got_close = self.read_close = False
        self.opened_at = self.receives_until = 0
        self.frames = deque()
        self.opens = 0


class Cable:
    def __init__(self, world, number, *, generation, busy_poll, is_known):
        self.world, self.generation, self.busy_poll = world, generation, busy_poll
        self.ends = End(), End()
        self.known_as = Ends((9 + number,) * 2) if is_known else Ends()
        self.is_plugged, self.loss, self.has_rings = True, 0, True

    def plug(self, is_plugged):
        self.is_plugged = is_plugged
        for end in () if is_plugged else self.ends:
            end.has_paths, end.receives_until = False, 0
            end.frames.clear()
            if end.user:
                end.user.poke()

    def send(self, side, frame):
        world, end, peer = self.world, self.ends[side], self.ends[not side]
        if not end.has_paths:
            return
        is_received = peer.has_paths or world.clock.now < peer.receives_until
        if frame is not CLOSE:
            # An end with a dead descriptor has vanished, though it may not know so itself.
            # An earlier run's CLOSE says nothing of this one.
            knows_of_close = end.read_close and end.got_close
            is_known_open = peer.user or (end.has_met_peer and not knows_of_close)
            world.check(is_received or is_known_open, "data went to an end that was not open")
        elif not is_received:
            cannot_follow = end.has_met_peer and (self.busy_poll or self.generation == 74)
            # A listener opens all the streams that it cannot tell apart.
            is_spare = side and not (
                end.has_met_peer or self.known_as.hopids or world.has_one_cable
            )
            is_excused = cannot_follow or is_spare or world.was_disturbed_since(end.opened_at)
            world.check(is_excused, "a CLOSE went to an end that was not open")
        if world.random.random() < self.loss:
            world.disturb(frame is CLOSE)
        # What finds no open end waits for the next opening. With busy_poll every second CLOSE is
        # such a one, and if those waited, no program could ever open the stream again.
        elif peer.has_paths or not (is_received or self.busy_poll):
            peer.frames.append(frame)
            peer.got_close |= frame is CLOSE and peer.has_paths
            if peer.user:
                peer.user.poke()


class Device:
    """In the place of stream_device.Device."""

    def __init__(self, cable, side):
        self.cable, self.side, self.end = cable, side, cable.ends[side]
        self.place = Place(Path("model"), cable.known_as)
        self.fd = self.report_fd = -1
        self.report = self.engine = self.stream = None
        self.blocked_until = 0
        self.is_dead = False

    def poke(self):
        (self.engine or self.stream).poke()

    def find(self):
        pass

    def check_unused(self):
        if self.end.user:
            raise OSError(errno.EBUSY, "it is in use by another process")

    def open(self):
        cable, end, peer = self.cable, self.end, self.cable.ends[not self.side]
        self.check_unused()
        if not cable.is_plugged or self.is_dead:
            raise device_error(errno.ENXIO)
        if not cable.has_rings and self.side:
            cable.world.disturb()
            raise device_error(errno.ENOMEM)
        end.user, end.has_paths, self.fd = self, True, 3
        end.has_met_peer, end.got_close, end.read_close = bool(peer.user), False, False
        peer.has_met_peer = True
        peer.read_close &= cable.generation != 72
        end.opened_at = cable.world.clock.now
        end.opens += 1

    def close(self):
        cable, end, self.fd = self.cable, self.end, -1
        if end.user is not self:
            return
        if not (cable.generation == 74 and end.got_close):
            cable.send(self.side, CLOSE)
        waits = cable.generation != 74 and not cable.busy_poll
        self.blocked_until = cable.world.clock.now + CLOSING_SECONDS * waits
        end.receives_until = self.blocked_until if end.has_paths else 0
        end.has_paths, end.user = False, None
        end.frames.clear()

    def read(self, nbytes):
        assert self.fd >= 0 or self.is_dead
        end = self.end
        if not self.cable.is_plugged or self.is_dead:
            raise device_error(errno.ENXIO)
        if end.read_close and self.cable.generation != 72:
            return b""
        if not end.frames:
            return None
        if (frame := end.frames.popleft()) is CLOSE:
            end.read_close = True
            return b""
        if frame[nbytes:]:
            end.frames.appendleft(frame[nbytes:])
        return frame[:nbytes]

    def write(self, data):
        assert self.fd >= 0 or self.is_dead
        if not self.cable.is_plugged or self.is_dead:
            raise device_error(errno.ENXIO)
        self.cable.send(self.side, data)

    def lend(self, engine, ring_frames):
        self.engine, engine.device = engine, self
        return engine

    def take_back(self):
        report, self.report = self.report, None
        return report


class Engine:
    """Uses a stream as the engine does: it pings, falls silent, says goodbye and gives it back."""

    def __init__(self, process, salt):
        self.device, self._process, self._salt = None, process, salt
        self._clock = process.world.clock
        self._heard_at, self._parted_at, self._probes = self._clock.now, None, 0
        self._clock.at(0, self._tick)

    @property
    def is_up(self):
        return self.device and not self._parted_at and self._clock.now - self._heard_at < 1

    def poke(self):
        self._process.on_thread(self._read)

    def end(self, error=0):
        if device := self.device:
            self.device, device.engine, device.report = None, None, error
            device.poke()

    def part(self):
        if self.device and not self._parted_at:
            self._parted_at = self._clock.now
            self._write(b"bye")

    def _write(self, word):
        try:
            self.device.write(self._salt + word)
        except OSError as error:
            self.end(error.errno)

    def _read(self):
        while self.device and self.device.fd >= 0:
            try:
                frame = self.device.read(4096)
            except OSError as error:
                return self.end(error.errno)
            if frame is None:
                return None
            if not frame:
                self.end(errno.ECONNRESET)
            elif frame == self._salt + b"bye":
                self.part()
                self.end()
            elif frame.startswith(self._salt):
                self._heard_at, self._probes = self._clock.now, 0
        return self.end()

    def _tick(self):
        self._read()
        if self._parted_at and self._clock.now - self._parted_at >= 0.5:
            self.end()
        if self.device and not self._parted_at and self._probes < 6:
            self._probes += 1
            self._write(b"ping")
        if self.device:
            self._process.on_thread(self._tick, after=0.25)
