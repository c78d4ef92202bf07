"""Upload a dictionary to the Hugging Face Hub, for `dictlearn push`."""

import dataclasses
from pathlib import Path
from tempfile import TemporaryDirectory

from ..dictionary.lazy import LazyDictionary
from ..dictionary.loading import WEIGHTS_PATTERN
from ..dictionary.module import Dictionary
from ..dictionary.serialization import write_spec
from ..dictionary.spec import DictionarySpec
from ..errors import UserError, get_first_line
from ..tables import format_table


def build_model_card(spec: DictionarySpec, repository: str) -> str:
    from huggingface_hub import ModelCardData

    header = ModelCardData(library_name="dictlearn", tags=["sparse-dictionary", "interpretability", spec.kind])
    properties = {
        "Kind": spec.kind,
        "Model": " and ".join(f"`{model.name}`" for model in spec.models) or "not recorded",
        "Reads": f"`{spec.reads[0].hook}` at blocks {[site.layer for site in spec.reads]}",
        "Writes": f"`{spec.writes[0].hook}` at blocks {[site.layer for site in spec.writes]}",
        "Features": f"{spec.group_count} × {spec.features:,}",
        "Activation": spec.activation + f", k = {spec.top_k} a layer" * bool(spec.top_k),
    }
    return f"""---
{header.to_yaml()}
---

# A sparse dictionary, for dictlearn

{format_table([properties])}

```python
import dictlearn

d = dictlearn.load({repository!r})
acts = d.encode(x)  # x: [tokens, {len(spec.reads)}, {spec.d_in}]
```
"""


def push_dictionary(dictionary: Dictionary, repository: str, public: bool = False) -> str:
    """Upload the weights and a model card, and return the repository's URL. Local paths are not uploaded."""
    from huggingface_hub import HfApi

    models = tuple(
        model._replace(name=Path(model.name).name) if Path(model.name).is_absolute() else model
        for model in dictionary.spec.models
    )
    corpora = tuple(corpus.strip_source_path() for corpus in dictionary.spec.corpora)
    spec = dataclasses.replace(dictionary.spec, models=models, corpora=corpora)
    with TemporaryDirectory() as directory:
        if isinstance(dictionary, LazyDictionary):
            for file in dictionary.reader.files:
                Path(directory, file.path.name).symlink_to(file.path.resolve())
        else:
            dictionary.write_shard(Path(directory))
        write_spec(spec, Path(directory))
        Path(directory, "README.md").write_text(build_model_card(spec, repository), encoding="utf-8")
        try:
            api = HfApi()
            url = api.create_repo(repository, private=not public, exist_ok=True)
            if not public and not api.repo_info(url.repo_id).private:
                raise UserError("the repository exists and is public; pass --public to upload to it")
            api.upload_folder(
                repo_id=url.repo_id,
                folder_path=directory,
                commit_message="Upload with dictlearn",
                delete_patterns=WEIGHTS_PATTERN,  # A previous upload may have had different shard files.
            )
        except Exception as error:
            raise UserError(f"could not push to {repository}: {get_first_line(error)}") from None
    return str(url)
