"""Replies that the simulated chips never give, from a scripted bus."""

import pytest

from edge.acquire.bus import AdcFault, Bus
from edge.acquire.chips import ad7606, ads131, default_wiring, driver_for
from tests.edge.acquire.delivery import rig


class Ad7606Registers:
    def __init__(self, identity, writable=True, crc_error=0):
        self.values, self.writable, self.crc_error, self.next = {0x2F: identity}, writable, crc_error, 0

    def xfer2(self, sent):
        word = bytes([0, self.next])
        if sent[0] & 0x40:
            self.next = self.values.get(sent[0] & 0x3F, 0)
        elif self.writable:
            self.values[sent[0]] = sent[1]
        return [*word, ad7606.REGISTER_CRC.of(word)[0] ^ self.crc_error][: len(sent)]


class Ads131Constant:
    def __init__(self, crc_error):
        body = bytes.fromhex("2400").ljust(15, b"\0")
        self.reply = [*body, *(byte ^ crc_error for byte in ads131.CRC.of(body)), 0]

    def xfer2(self, _sent):
        return self.reply


def initialise(chip, spi):
    settings, rate_hz = default_wiring(chip, rig())
    driver_for(settings, rig()).initialise(Bus(spi, {}), rate_hz)


@pytest.mark.parametrize("identity", [0x20, 0x22, 0x2F])
def test_any_revision_of_the_ad7606c_is_configured(identity):
    initialise("ad7606c", spi := Ad7606Registers(identity))
    assert [spi.values[address] for address in (0x02, 0x03, 0x06, 0x21)] == [0x48, 0x11, 0x11, 0x05]


@pytest.mark.parametrize(
    ("chip", "spi", "cause"),
    [
        ("ad7606c", Ad7606Registers(0x22, writable=False), "0x02 reads 0x00 after 0x48 was written.*MOSI"),
        ("ad7606c", Ad7606Registers(0x22, crc_error=1), "0x02 fails its CRC"),
        ("ads131m04", Ads131Constant(0), "0x02 reads 0x2400 after 0x1110 was written.*MOSI"),
        ("ads131m04", Ads131Constant(1), "0x02 fails its CRC"),
    ],
)
def test_every_register_is_read_back(chip, spi, cause):
    with pytest.raises(AdcFault, match=cause):
        initialise(chip, spi)
