from vllm_logits.protocol import wire


def decode_binary(body, piece=1 << 16):
    decoder = wire.BinaryDecoder()
    for first in range(0, len(body), piece):
        decoder.feed(body[first : first + piece])
    return decoder.finish()
