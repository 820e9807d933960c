import sys

from scripts.reference.pages import FOLDER, generate
from scripts.reference.sections import undescribed

files = generate()
for name, text in files.items():
    (FOLDER / name).write_text(text)
sys.exit("\n".join(line for text in files.values() for line in undescribed(text)) or None)
