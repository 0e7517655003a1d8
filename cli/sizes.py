"""The new models that -e can name. They are llm.c's."""

# Layers, heads and width.
GPT2 = [(6, 6, 384), (12, 12, 768), (24, 16, 1024), (36, 20, 1280), (48, 25, 1600)]
GPT2 += [(60, 30, 1920), (72, 30, 2880), (84, 36, 3456)]
GPT3 = [(6, 6, 384), (12, 12, 768), (24, 16, 1024), (24, 16, 1536), (24, 16, 2048)]
GPT3 += [(32, 32, 2560), (32, 32, 4096)]

# With the number of learned positions. 0 means rotary positions, and a context of -t.
SIZES = {f"d{size[0]}": (*size, 0) for size in GPT2}
SIZES |= {f"gpt2:d{size[0]}": (*size, 1024) for size in GPT2}
SIZES |= {f"gpt3:c{size[2]}": (*size, 2048) for size in GPT3}
