"""Asks a language model one question after another.

python examples/generate.py SmolLM2-360M-Instruct "Why is the sea salty?" "And a lake?"
"""

import sys

import cotan

chat = cotan.Generator(cotan.load_language_model(sys.argv[1]))  # a folder, a GGUF file or an ONNX file
for question in sys.argv[2:]:
    chat.reply(question, on_text=lambda text: print(text, end="", flush=True))
    print()
