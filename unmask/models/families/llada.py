"""LLaDA and LLaDA-MoE: Llama's and Qwen3-MoE's layers under other names, fully bidirectional."""

from unmask.config.sampling import SamplingParams
from unmask.decoders.base import Scheme
from unmask.decoders.bidirectional import Bidirectional
from unmask.kernels.routing import SoftmaxRouting
from unmask.models.base import Family, Model
from unmask.models.defaults import decoding_defaults, mask_id
from unmask.models.families.d2f import with_d2f
from unmask.models.layers import FeedForward, MixtureOfExperts, activation_named, top_k
from unmask.models.loading.folder import ModelFolder
from unmask.models.loading.loader import Loader
from unmask.models.rotary import rope_parameters
from unmask.models.transformer import Names, Shape, Transformer

NAMES = Names(
    embedding="model.transformer.wte",
    final_norm="model.transformer.ln_f",
    head="model.transformer.ff_out",
    layer="model.transformer.blocks.{}",
    attention_norm="attn_norm",
    qkv=("q_proj", "k_proj", "v_proj"),
    attention_out="attn_out",
    mlp_norm="ff_norm",
    mlp=("ff_proj", "up_proj", "ff_out"),
)
DEFAULTS = SamplingParams(max_tokens=128, block_size=128, commit="static", temperature=0.0)


def build(folder: ModelFolder, load: Loader) -> Model:
    config = folder.config
    config.require(block_type="llama", layer_norm_type="rms", rope=True, alibi=False)
    config.require(include_bias=False, attention_layer_norm=False, input_emb_norm=False, scale_logits=False)
    config.require(layer_norm_with_affine=True, bias_for_layer_norm=False, block_group_size=1)
    config.ignore("alibi_bias_max", "attention_layer_norm_with_affine", "mlp_ratio")
    config.ignore("num_hidden_layers", "num_attention_heads", "max_position_embeddings")  # aliases that tools add
    hidden, heads = config.size("d_model"), config.size("n_heads")
    if (kv_heads := config.size("n_kv_heads", heads)) == 1:
        config.ignore("multi_query_attention")
    shape = Shape(
        vocab_size=config.size("embedding_size", config.size("vocab_size")),
        hidden=hidden,
        layers=config.size("n_layers"),
        heads=heads,
        kv_heads=kv_heads,
        head_dim=hidden // heads,
        mlp_width=config.size("mlp_hidden_size"),
        positions=config.size("max_sequence_length"),
        eps=config.get("rms_norm_eps", 1e-5),
        rope=rope_parameters(config),
        activation=activation_named(config.get("activation_type", "silu")),
        tied=config.get("weight_tying", False),
        qkv_bias=config.get("include_qkv_bias", False),
        names=NAMES,
    )
    return Transformer(load, shape)


def build_moe(folder: ModelFolder, load: Loader) -> Model:
    config = folder.config
    config.require(moe_layer_freq=[1] * config.size("num_hidden_layers"), moe_router_enable_expert_bias=False)
    config.require(shared_expert_intermediate_size=None, clip_qkv=None)
    # Whatever these say, its authors' router takes the best of a softmax and leaves their weights as they are.
    config.ignore("norm_topk_prob", "moe_router_score_function", "routed_scaling_factor")
    config.ignore("router_num_group", "router_topk_group")
    shape = Shape.read(
        config,
        mlp_width=config.size("expert_intermediate_size"),
        qk_norm=config.get("qk_layernorm", False),
        eps=config.get("rms_norm_eps", 1e-5),
    )
    routing = SoftmaxRouting(top_k(config), renormalize=False)

    def experts(load: Loader, layer: str, index: int) -> FeedForward:
        return MixtureOfExperts(load, f"{layer}.mlp", config, shape.activation, routing, width=shape.mlp_width)

    return Transformer(load, shape, experts)


def scheme(folder: ModelFolder) -> Scheme:
    return Bidirectional(
        defaults=decoding_defaults(folder, DEFAULTS),
        stop_ids=folder.stop_ids(),
        mask_id=mask_id(folder, "<|mdm_mask|>", "<|mask|>"),
        raw_confidence=True,
        takes_guidance=True,
    )


FAMILIES = [
    Family("llada", ("LLaDAModelLM",), build, scheme, with_d2f(scheme, shift=0)),
    # LLaDA-MoE's published config has the dense model's type, and copies saved by the dllm library have the other.
    *(Family(kind, ("LLaDAMoEModel", "LLaDAMoEModelLM"), build_moe, scheme) for kind in ("llada", "lladamoe")),
]
