"""Pairwise masks that cancel in the sum over all sites (Bonawitz et al., 2017)."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

from unskew.deploy.protocol.packets import MaskingKey
from unskew.deploy.protocol.wire import Packet, ProtocolError
from unskew.deploy.study.keys import (
    PrivateKey,
    make_site_key,
    parse_public_key,
    public_text,
    read_site_key,
)
from unskew.deploy.study.public_keys import PublicKeys
from unskew.runs.storage import write_text
from unskew.tensors import Tensors
from unskew.text import short_hash

_ECDSA = ec.ECDSA(hashes.SHA384(), deterministic_signing=True)
Roster = Mapping[str, MaskingKey]


@dataclass(frozen=True)
class Masks:
    """The coordinator may have made the site's `key`, so the masks come from one made here."""

    site: str
    key: PrivateKey
    public_keys: PublicKeys
    masking_key: Path
    used: Path
    """A folder with a hash of what each mask has covered. A fresh copy of the kit must find it."""

    def offer(self) -> MaskingKey:
        public = public_text(self._own().public_key())
        return MaskingKey(
            public=public, signature=self.key.sign(self._signed(public), _ECDSA).hex()
        )

    def check(self, roster: Roster) -> None:
        if roster.keys() != self.public_keys.sites.keys():
            raise ProtocolError("its keys.toml lists other sites than the coordinator's")
        if roster[self.site] != self.offer():
            raise ProtocolError(
                "it began this run with another masking.key; use the kit that has it, or let all "
                "members start a new run with --overwrite"
            )
        for site, offered in roster.items():
            try:
                signature, signed = bytes.fromhex(offered.signature), self._signed(offered.public)
                self.public_keys.key_of(site).verify(signature, signed, _ECDSA)
            except (InvalidSignature, ValueError):
                raise ProtocolError(
                    f"its keys.toml is not the coordinator's, or the key of {site!r} is forged"
                ) from None

    def cover(self, roster: Roster, tensors: Tensors, *sum_id: object) -> Tensors:
        """`tensors` are 64-bit integers. Every site must name the sum by the same `sum_id`."""
        own, fingerprint = self._own(), fingerprint_of(roster)
        self._use_once(Packet(fingerprint, {}, tensors), short_hash(sum_id))
        covered = {
            name: value.numpy().reshape(-1).view(np.uint64) for name, value in tensors.items()
        }
        for peer in roster.keys() - {self.site}:
            theirs = parse_public_key(roster[peer].public, self.public_keys.path)
            secret = own.exchange(ec.ECDH(), theirs)
            for name, value in covered.items():
                mask = _stream(secret, (fingerprint, *sum_id, name), len(value))
                covered[name] = value + mask if self.site < peer else value - mask
        return {
            name: torch.from_numpy(value.view(np.int64)).reshape(tensors[name].shape)
            for name, value in covered.items()
        }

    def _own(self) -> PrivateKey:
        if not self.masking_key.exists():
            make_site_key(self.masking_key)
        return read_site_key(self.masking_key)

    def _signed(self, public: str) -> bytes:
        return f"unskew masking key {self.public_keys.study} {public}".encode()

    def _use_once(self, content: Packet, sum_id: str) -> None:
        """One mask on two values, or one value in sums over other sites, shows a difference."""
        record, digest = self.used / sum_id, hashlib.sha256(content.encode()).hexdigest()
        if not record.exists():
            write_text(record, digest)
        if record.read_text() != digest:
            raise ProtocolError(
                "it has taken part in this sum with other values or other sites; all members "
                "must start a new run with --overwrite or another --out"
            )


def fingerprint_of(roster: Roster) -> str:
    return short_hash(sorted((site, key.public) for site, key in roster.items()))


def _stream(secret: bytes, context: object, length: int) -> np.ndarray:
    key = HKDF(hashes.SHA256(), 32, b"unskew mask", ascii(context).encode()).derive(secret)
    cipher = Cipher(algorithms.ChaCha20(key, bytes(16)), mode=None)  # each key is used once
    return np.frombuffer(cipher.encryptor().update(bytes(8 * length)), "<u8")
