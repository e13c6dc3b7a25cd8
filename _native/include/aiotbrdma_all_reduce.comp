// The all-reduce of aiotbrdma_gpu.h on floats, as a Vulkan compute shader. It needs shaderInt64.
//
// Zero `progress`, and dispatch one workgroup until `done` is `count` or `has_failed` is set. A dispatch
// waits only briefly for the peers, since drivers end a shader that runs for long.
#version 450
#extension GL_EXT_shader_explicit_arithmetic_types_int64 : require

layout(local_size_x = 128) in;

// A mailbox to each other rank, in the order of the ranks, `stride` bytes apart. Both are one binding.
layout(binding = 0) coherent volatile buffer Words { uint64_t words[]; };
layout(binding = 0) coherent volatile buffer Payloads { float payloads[]; };
layout(binding = 1) buffer Data { float data[]; };
layout(binding = 2) coherent buffer Progress { uint posted, done, has_failed; } progress;
layout(push_constant) uniform Call { uint rank, ranks, count, stride; };

// Words of a mailbox's header and of a letter, as in aiotbrdma_mailbox.h.
const uint SLOTS = 1, SLOT_BYTES = 2, STATE = 3, POSTED = 8, SENT = 16, RECEIVED = 24, HEADER = 32;
const uint TAG = 0, NBYTES = 1, FLAG = 2, LETTER = 8;
const uint OUTBOX = 0, INBOX = 1, OPEN = 1;

const uint WAIT = 0, SEND = 1, ADD = 2, STOP = 3;
// Lavapipe ends a shader's loops after 65,535 turns in all.
const uint MOST_TURNS = 20000;

shared uint next_step, done;

uint box_of(uint peer) { return peer * (stride / 8); }

uint ring_of(uint box, uint ring)
{
    return box + HEADER + ring * uint(words[box + SLOTS]) * (LETTER + uint(words[box + SLOT_BYTES]) / 8);
}

uint slot_of(uint box, uint ring)
{
    return uint(words[box + (ring == OUTBOX ? POSTED : RECEIVED)] % words[box + SLOTS]);
}

// The next letter of a ring, in words; and its payload, in floats.
uint letter_of(uint box, uint ring) { return ring_of(box, ring) + slot_of(box, ring) * LETTER; }

uint payload_of(uint box, uint ring)
{
    uint first = ring_of(box, ring) + uint(words[box + SLOTS]) * LETTER;
    return 2 * first + slot_of(box, ring) * (uint(words[box + SLOT_BYTES]) / 4);
}

uint length_from(uint start) { return min(count - start, uint(words[SLOT_BYTES]) / 4); }

// A bit for each peer.
uint ended_mailboxes()
{
    uint ended = 0;
    for (uint peer = 0; peer + 1 < ranks; peer++)
        ended |= uint(words[box_of(peer) + STATE] > OPEN) << peer;
    return ended;
}

uint choose_step(uint ended)
{
    if (progress.done == count || progress.has_failed != 0)
        return STOP;
    bool sends = progress.posted == progress.done, is_possible = true;
    for (uint peer = 0; peer + 1 < ranks; peer++) {
        uint box = box_of(peer);
        bool is_ready = sends ? words[box + POSTED] - words[box + SENT] < words[box + SLOTS]
                              : words[letter_of(box, INBOX) + FLAG] == words[box + RECEIVED] + 1;
        if (!is_ready && (ended >> peer & 1) != 0)
            progress.has_failed = 1;
        is_possible = is_possible && is_ready;
    }
    return !is_possible ? WAIT : sends ? SEND : ADD;
}

void check_letters()
{
    for (uint peer = 0; peer + 1 < ranks; peer++) {
        uint letter = letter_of(box_of(peer), INBOX);
        if (words[letter + TAG] != count - done || words[letter + NBYTES] != 4 * length_from(done)) {
            progress.has_failed = 1;
            next_step = STOP;
        }
    }
}

void fill_slots(uint start, uint length)
{
    for (uint peer = 0; peer + 1 < ranks; peer++) {
        uint letter = letter_of(box_of(peer), OUTBOX), payload = payload_of(box_of(peer), OUTBOX);
        if (gl_LocalInvocationID.x == 0) {
            words[letter + TAG] = count - start;
            words[letter + NBYTES] = 4 * length;
        }
        for (uint at = gl_LocalInvocationID.x; at < length; at += gl_WorkGroupSize.x)
            payloads[payload + at] = data[start + at];
    }
}

void add_letters(uint start, uint length)
{
    for (uint at = gl_LocalInvocationID.x; at < length; at += gl_WorkGroupSize.x) {
        precise float sum = 0;
        for (uint each = 0; each < ranks; each++)
            sum += each == rank ? data[start + at]
                                : payloads[payload_of(box_of(each - uint(each > rank)), INBOX) + at];
        data[start + at] = sum;
    }
}

void end_step(uint step, uint length)
{
    for (uint peer = 0; peer + 1 < ranks; peer++) {
        uint box = box_of(peer), letter = letter_of(box, OUTBOX);
        if (step == ADD)
            words[box + RECEIVED] += 1;
        else
            words[letter + FLAG] = words[box + POSTED] += 1;
    }
    if (step == ADD)
        progress.done += length;
    else
        progress.posted += length;
}

void main()
{
    bool is_first = gl_LocalInvocationID.x == 0;
    uint turns_of_a_step = ranks * (uint(words[SLOT_BYTES]) / 4 / gl_WorkGroupSize.x + 4) * 2;
    for (uint turns = 0; turns == 0 || turns + turns_of_a_step < MOST_TURNS; turns += turns_of_a_step) {
        // All invocations pass each memory barrier, since lavapipe takes it for a barrier().
        uint ended = is_first ? ended_mailboxes() : 0;
        memoryBarrierBuffer();
        if (is_first) {
            next_step = choose_step(ended);
            done = progress.done;
        }
        memoryBarrierBuffer();
        if (is_first && next_step == ADD)
            check_letters();
        memoryBarrier();
        barrier();
        uint step = next_step, length = length_from(done);
        if (step == SEND)
            fill_slots(done, length);
        else if (step == ADD)
            add_letters(done, length);
        memoryBarrier();
        barrier();
        if (step == STOP)
            break;
        if (is_first && step != WAIT)
            end_step(step, length);
    }
}
