"""Pairwise masks that cancel in the sum over all sites (Bonawitz et al., 2017)."""

import hashlib
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

from unskew.deploy.protocol.wire import Packet, ProtocolError
from unskew.deploy.study.keys import PrivateKey
from unskew.deploy.study.public_keys import PublicKeys
from unskew.runs.storage import write_text
from unskew.tensors import Tensors
from unskew.text import short_hash


@dataclass(frozen=True)
class Masks:
    site: str
    key: PrivateKey
    public_keys: PublicKeys
    used: Path
    """A folder with a hash of what each mask has covered. A fresh copy of the kit must find it."""

    def cover(self, tensors: Tensors, *sum_id: object) -> Tensors:
        """`tensors` are 64-bit integers. Every site must name the sum by the same `sum_id`."""
        self._use_once(tensors, short_hash(sum_id))
        covered = {
            name: value.numpy().reshape(-1).view(np.uint64) for name, value in tensors.items()
        }
        for peer in self.public_keys.sites.keys() - {self.site}:
            secret = self.key.exchange(ec.ECDH(), self.public_keys.key_of(peer))
            for name, value in covered.items():
                mask = _stream(secret, (self.public_keys.fingerprint, *sum_id, name), len(value))
                covered[name] = value + mask if self.site < peer else value - mask
        return {
            name: torch.from_numpy(value.view(np.int64)).reshape(tensors[name].shape)
            for name, value in covered.items()
        }

    def _use_once(self, tensors: Tensors, sum_id: str) -> None:
        """One mask on two values, or one value in sums over other sites, shows a difference."""
        content = Packet(self.public_keys.fingerprint, {}, tensors).encode()
        record, digest = self.used / sum_id, hashlib.sha256(content).hexdigest()
        if not record.exists():
            write_text(record, digest)
        if record.read_text() != digest:
            raise ProtocolError(
                "it has taken part in this sum with other values or other sites; all members "
                "must start a new run with another --out"
            )


def _stream(secret: bytes, context: object, length: int) -> np.ndarray:
    key = HKDF(hashes.SHA256(), 32, b"unskew mask", ascii(context).encode()).derive(secret)
    cipher = Cipher(algorithms.ChaCha20(key, bytes(16)), mode=None)  # each key is used once
    return np.frombuffer(cipher.encryptor().update(bytes(8 * length)), "<u8")
