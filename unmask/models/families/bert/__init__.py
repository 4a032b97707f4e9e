"""BERT, RoBERTa and ModernBERT: masked language models, run as fully bidirectional denoisers."""

from unmask.config.sampling import SamplingParams
from unmask.decoders.base import Scheme
from unmask.decoders.bidirectional import Bidirectional
from unmask.models.base import Family, Model
from unmask.models.defaults import decoding_defaults, mask_id
from unmask.models.families.bert.encoder import Encoder, EncoderNames
from unmask.models.families.bert.modernbert import ModernBert
from unmask.models.loading.folder import ModelFolder
from unmask.models.loading.loader import Loader

BERT = EncoderNames("bert", "cls.predictions", "cls.predictions.transform.dense", "cls.predictions.transform.LayerNorm")
ROBERTA = EncoderNames("roberta", "lm_head", "lm_head.dense", "lm_head.layer_norm")
DEFAULTS = SamplingParams(max_tokens=16, commit="static", temperature=0.0)  # they never learned to fill long runs


def bert(folder: ModelFolder, load: Loader) -> Model:
    return Encoder(load, folder.config, BERT)


def roberta(folder: ModelFolder, load: Loader) -> Model:
    return Encoder(load, folder.config, ROBERTA, first_position=folder.config.get("pad_token_id", 1) + 1)


def modernbert(folder: ModelFolder, load: Loader) -> Model:
    return ModernBert(load, folder.config)


def scheme(folder: ModelFolder) -> Scheme:
    closing = folder.tokenizer.wrapping[1] if folder.tokenizer else []  # [SEP] or </s>
    return Bidirectional(
        defaults=decoding_defaults(folder, DEFAULTS),
        stop_ids=frozenset(closing),
        mask_id=mask_id(folder, "[MASK]", "<mask>"),
        closing_id=closing[-1] if closing else None,
    )


FAMILIES = [
    Family("bert", ("BertForMaskedLM", "BertForPreTraining"), bert, scheme),
    Family("roberta", ("RobertaForMaskedLM",), roberta, scheme),
    Family("modernbert", ("ModernBertForMaskedLM",), modernbert, scheme),
]
