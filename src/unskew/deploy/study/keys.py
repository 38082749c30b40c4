"""The coordinator's certificate and the sites' keys."""

import os
from datetime import UTC, datetime, timedelta
from ipaddress import ip_address
from pathlib import Path

from cryptography import x509
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import Encoding, PrivateFormat, PublicFormat

from unskew.deploy.study.address import LOOPBACK, Address
from unskew.errors import InputError

PrivateKey = ec.EllipticCurvePrivateKey
PublicKey = ec.EllipticCurvePublicKey

LIFETIME = timedelta(days=5 * 365)


def write_secret(path: Path, content: bytes) -> None:
    """Readable by its owner alone from its first moment. It never replaces a file."""
    try:
        with os.fdopen(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
            file.write(content)
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}.") from None


def make_site_key(path: Path) -> str:
    """Write a private key, and return its public half."""
    key = ec.generate_private_key(ec.SECP384R1())
    write_secret(path, _private_bytes(key, PrivateFormat.OpenSSH))
    return public_text(key.public_key())


def read_site_key(path: Path) -> ec.EllipticCurvePrivateKey:
    try:
        key = serialization.load_ssh_private_key(path.read_bytes(), None)
    except (OSError, ValueError, TypeError, UnsupportedAlgorithm):
        key = None
    if not isinstance(key, ec.EllipticCurvePrivateKey):
        raise InputError(
            f"{path} is missing or is not a site's private key. If you made your own with "
            "`unskew deploy keys new`, pass it as --key."
        )
    return key


def parse_public_key(text: str, where: Path) -> ec.EllipticCurvePublicKey:
    try:
        key = serialization.load_ssh_public_key(text.encode())
    except (ValueError, UnsupportedAlgorithm):
        key = None
    if not isinstance(key, ec.EllipticCurvePublicKey):
        raise InputError(
            f"{where} does not hold an ECDSA public key. Use the .pub file that "
            "`unskew deploy keys new` writes."
        )
    return key


def public_text(key: ec.EllipticCurvePublicKey) -> str:
    return key.public_bytes(Encoding.OpenSSH, PublicFormat.OpenSSH).decode()


def make_certificates(address: Address, authority: Path, certificate: Path, key: Path) -> None:
    """The authority signs once and its key is never stored, so it can vouch for nothing else."""
    signer, server = (ec.generate_private_key(ec.SECP384R1()) for _ in range(2))
    names = [
        x509.IPAddress(address.ip) if address.ip else x509.DNSName(address.host),
        x509.DNSName("localhost"),
        x509.IPAddress(ip_address(LOOPBACK)),
    ]
    signs_certificates = x509.KeyUsage(
        key_cert_sign=True,
        crl_sign=False,
        digital_signature=False,
        content_commitment=False,
        key_encipherment=False,
        data_encipherment=False,
        key_agreement=False,
        encipher_only=False,
        decipher_only=False,
    )
    authority.write_bytes(
        _certify(signer, signer, x509.BasicConstraints(True, 0), signs_certificates)
    )
    certificate.write_bytes(_certify(server, signer, x509.SubjectAlternativeName(names)))
    write_secret(key, _private_bytes(server, PrivateFormat.PKCS8))


def check_certificate(certificate: bytes, key: bytes, authority: bytes, address: Address) -> None:
    """As a site will, so that a mistake shows before the kits have gone out."""
    from cryptography.x509.verification import PolicyBuilder, Store, VerificationError

    name = x509.IPAddress(address.ip) if address.ip else x509.DNSName(address.host)
    try:
        own, *chain = x509.load_pem_x509_certificates(certificate)
        store = Store(x509.load_pem_x509_certificates(authority))
        PolicyBuilder().store(store).build_server_verifier(name).verify(own, chain)
        if serialization.load_pem_private_key(key, None).public_key() != own.public_key():
            raise ValueError("the key is not the certificate's")
    except (ValueError, TypeError, UnsupportedAlgorithm, VerificationError) as error:
        raise InputError(
            f"The certificate cannot serve {address.host}: {error}. All three files must be PEM, "
            "and the key must have no password."
        ) from None


def _certify(
    subject: ec.EllipticCurvePrivateKey,
    signer: ec.EllipticCurvePrivateKey,
    *extensions: x509.ExtensionType,
) -> bytes:
    def name(key: ec.EllipticCurvePrivateKey) -> x509.Name:
        text = "unskew authority" if key is signer else "unskew coordinator"
        return x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, text)])

    now = datetime.now(UTC)
    builder = (
        x509.CertificateBuilder()
        .subject_name(name(subject))
        .issuer_name(name(signer))
        .public_key(subject.public_key())
        .serial_number(x509.random_serial_number())
        .not_valid_before(now - timedelta(days=1))
        .not_valid_after(now + LIFETIME)
    )
    for extension in (
        x509.SubjectKeyIdentifier.from_public_key(subject.public_key()),
        x509.AuthorityKeyIdentifier.from_issuer_public_key(signer.public_key()),
        *extensions,
    ):
        builder = builder.add_extension(extension, isinstance(extension, x509.BasicConstraints))
    return builder.sign(signer, hashes.SHA384()).public_bytes(Encoding.PEM)


def _private_bytes(key: ec.EllipticCurvePrivateKey, form: PrivateFormat) -> bytes:
    return key.private_bytes(Encoding.PEM, form, serialization.NoEncryption())
