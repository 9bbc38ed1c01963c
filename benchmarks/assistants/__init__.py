"""The benchmark on chat models: teach SmolLM2 some skills, fine-tune it in five ways, and measure what is lost."""
