from proxy.prompting.files import files_in
from tests.fakes import CHATML, HERMES, build_tokenizer


def test_a_folder_is_read_again_only_when_it_changes(tmp_path):
    folder = str(build_tokenizer(tmp_path))
    first = files_in(folder, False)
    assert first.template == CHATML
    assert files_in(folder, False) is first
    build_tokenizer(tmp_path, template=HERMES)
    assert files_in(folder, False).template == HERMES
