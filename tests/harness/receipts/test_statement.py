import json

from harness.receipts.statement import Receipt
from tests.support.command import RELEASED, receipt_of
from tests.support.errors import refused


def test_a_setting_from_changed_code_is_named(tmp_path):
    receipt = receipt_of(RELEASED / "lora")
    receipt["predicate"]["buildDefinition"]["externalParameters"]["recipe"]["optimizer"]["schedule"] = "polynomial"
    (tmp_path / "receipt.json").write_text(json.dumps(receipt))
    with refused("damaged_receipt", "optimizer.schedule", "polynomial"):
        Receipt.read(tmp_path / "receipt.json")
