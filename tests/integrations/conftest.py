def pytest_ignore_collect(collection_path, config):
    """These modules import the heavy extras, so they are not even loaded unless heavy tests are wanted."""
    if "not heavy" in config.option.markexpr and collection_path.name in (
        "test_avalanche.py",
        "test_lightning.py",
    ):
        return True
    return None
