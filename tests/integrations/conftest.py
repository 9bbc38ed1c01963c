def pytest_ignore_collect(collection_path, config):
    """This module imports Avalanche, so it is not even loaded unless heavy tests are wanted."""
    return ("not heavy" in config.option.markexpr and collection_path.name == "test_avalanche.py") or None
