import pytest

from seqrec.data.reading import read_interactions


@pytest.fixture
def read(tmp_path):
    def read(content, reader=read_interactions, **options):
        path = tmp_path / "log"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return reader(path, **options)

    return read
