"""Ed25519 keys, and the DSSE envelope around a receipt.

Reference: environment > Variables > SCOREWRIGHT_KEY_PASSPHRASE

If it is set, `keygen` encrypts the private key with it, and `sign` and `--sign-key` decrypt the key with it.
"""

import json
import os
from pathlib import Path

from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey
from securesystemslib.dsse import Envelope
from securesystemslib.exceptions import FormatError, VerificationError
from securesystemslib.signer import CryptoSigner, SSlibKey

from core.base.documents import read_json_object, write_atomically
from core.base.errors import BadInput
from core.stored.run_folder import RunFolder

PAYLOAD_TYPE = "application/vnd.in-toto+json"
PASSPHRASE = "SCOREWRIGHT_KEY_PASSPHRASE"
MAKE_ONE = "`scorewright keygen` makes a key pair."


def generate_key(private: Path) -> tuple[Path, str]:
    """Returns the public key's file, and the key's id."""
    public = private.with_name(f"{private.name}.pub")
    for path in (private, public):
        if os.path.lexists(path):
            raise BadInput(
                f"{path} already exists, and a key is never overwritten.",
                "Name another with --out.",
                cause="output_exists",
            )
    key, passphrase = Ed25519PrivateKey.generate(), _passphrase()
    encryption = serialization.BestAvailableEncryption(passphrase) if passphrase else serialization.NoEncryption()
    private.parent.mkdir(parents=True, exist_ok=True)
    with os.fdopen(os.open(private, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
        file.write(key.private_bytes(serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, encryption))
    public.write_bytes(
        key.public_key().public_bytes(serialization.Encoding.PEM, serialization.PublicFormat.SubjectPublicKeyInfo)
    )
    return public, SSlibKey.from_crypto(key.public_key()).keyid


def load_private_key(path: Path) -> CryptoSigner:
    content = _read_key(path)
    is_encrypted = b"ENCRYPTED" in content
    try:
        key = serialization.load_pem_private_key(content, _passphrase() if is_encrypted else None)
    except (ValueError, TypeError, UnsupportedAlgorithm) as error:
        if is_encrypted:
            raise BadInput(
                f"{path} is encrypted, and {PASSPHRASE} does not open it.",
                "Set it to the passphrase.",
                cause="wrong_passphrase",
            ) from error
        raise BadInput(
            f"{path} is not a private key in PEM form.",
            f"{MAKE_ONE} Sign with the one without .pub.",
            cause="not_a_key",
        ) from error
    if not isinstance(key, Ed25519PrivateKey):
        raise BadInput(f"{path} is not an Ed25519 key.", MAKE_ONE, cause="not_ed25519")
    return CryptoSigner(key)


def load_public_key(path: Path) -> SSlibKey:
    try:
        key = serialization.load_pem_public_key(_read_key(path))
    except (ValueError, UnsupportedAlgorithm) as error:
        raise BadInput(
            f"{path} is not a public key in PEM form.", "Give the signer's .pub file.", cause="not_a_key"
        ) from error
    if not isinstance(key, Ed25519PublicKey):
        raise BadInput(f"{path} is not an Ed25519 key.", MAKE_ONE, cause="not_ed25519")
    return SSlibKey.from_crypto(key)


def sign(run: RunFolder, key: CryptoSigner) -> None:
    """Signs receipt.json, byte for byte. Existing signatures of the same bytes are kept."""
    envelope = Envelope(run.receipt.read_bytes(), PAYLOAD_TYPE, {})
    if run.envelope.exists() and (earlier := read_envelope(run.envelope)) and earlier.payload == envelope.payload:
        envelope = earlier
    envelope.sign(key)
    for folder in filter(Path.is_dir, (run.model, run.root)):
        write_atomically(folder / run.envelope.name, json.dumps(envelope.to_dict(), indent=2) + "\n")


def read_envelope(path: Path) -> Envelope | None:
    """Reads a DSSE envelope. Returns None if the file is malformed or its payload type is not a receipt's."""
    try:
        envelope = Envelope.from_dict(read_json_object(path))
    except (BadInput, FormatError, KeyError, TypeError, ValueError, AttributeError):
        return None
    return envelope if envelope.payload_type == PAYLOAD_TYPE else None


def is_signed_by(envelope: Envelope, key: SSlibKey) -> bool:
    try:
        envelope.verify([key], threshold=1)
    except VerificationError:
        return False
    return True


def retire_signature(run: RunFolder, attempt: int) -> None:
    """Sets the signature aside before the receipt changes. The renamed envelope still shows what was signed."""
    (run.model / run.envelope.name).unlink(missing_ok=True)
    if run.envelope.exists():
        run.envelope.rename(run.root / f"retired-leg-{attempt}.dsse.json")


def _passphrase() -> bytes | None:
    return os.fsencode(os.environ.get(PASSPHRASE, "")) or None


def _read_key(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise BadInput(f"the key {path} cannot be read: {error.strerror}.", MAKE_ONE, cause="unreadable") from error
