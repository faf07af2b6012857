"""What the sweep's models are made of.

`{a|b}` is a choice. `$x` is the operand, `$s` its shape, `$lead` that without the last size, `$c` its second size and
`$w` its last. `$d` is an axis other than the batch's, `$k` a small number, `$y` a float tensor of the same shape, `$z`
one that broadcasts, `$flags` a boolean mask and `$ids` integers below 20 of the shape `$lead`. After a `;` come the
step's member `$m`, and then a statement, in which `$t` is the step's result. A choice that torch refuses is dropped.
"""

_BIAS = "bias={True|True|False}"
_WINDOW = "{1|3|3|2|(1, 3)|5}, stride={1|1|2}, padding={0|1|1|2}"

FLOATS = ("torch.randn($s)", "torch.randn($s)", "torch.randn($s) * {0.2|3|8} + {0|1|-2}", "torch.rand($s) * {1|10|640}")
SHAPES = ("{8|16|32}", "{4|6|9}, {8|16|32}", "{3|4|8}, {6|8|9}, {6|8}", "{3|4|8}, {6|8|9}, {6|8}")
FLAGS = "torch.rand($s) < 0.7"
IDS = "torch.randint(20, ($s,), dtype=torch.{int64|int64|int32})"
PIXELS = "torch.randint(256, ($s,), dtype=torch.uint8)"

# The first op of a model whose input is pixels in NHWC order.
OPENINGS = (
    "$x.permute(0, 3, 1, 2).float() {/ 255|/ 127.5 - 1|* 1}",
    "($x.float() {/ 255|- 128}).permute(0, 3, 1, 2)",
    "$x{|[:, 1:]|.flip(-1)}.permute(0, 3, 1, 2) / 255",
)

_LAYERS = (
    f"$m($x); nn.Linear($w, {{4|8|16|32}}, {_BIAS})",
    f"$m($x); nn.Linear($w, $w, {_BIAS})",
    f"$m($x); nn.Conv2d($c, {{4|8|$c}}, {_WINDOW}, {_BIAS})",
    f"$m($x); nn.Conv2d($c, $c, 3, padding=1, {_BIAS}, padding_mode='{{zeros|zeros|zeros|reflect|replicate}}')",
    f"$m($x); nn.Conv2d($c, $c * {{1|1|2}}, {_WINDOW}, groups={{$c|$c|2}}, dilation={{1|1|2}})",
    "$m($x); nn.Sequential(nn.Conv2d($c, {8|$c}, {1|3}, padding='same'), nn.{ReLU|ReLU6|Hardswish|SiLU}())",
    "$m($x); nn.Conv1d($c, {4|$c}, {1|3|4}, stride={1|2}, padding={0|1}, groups={1|1|$c}, dilation={1|1|2})",
    "$m($x); nn.ConvTranspose{1|2}d($c, {4|$c}, {2|3|4}, stride={1|2}, padding={0|1}, groups={1|1|$c})",
    "$x @ $m; nn.Parameter(torch.randn($w, {8|$w}) / 3)",
    "$x @ $y.transpose(-1, -2)",
    "$x + $m($ids); nn.Embedding(20, $w)",
)
_NORMS = (
    "$m($x); nn.{LayerNorm|RMSNorm}($w, elementwise_affine={True|False})",
    "F.layer_norm($x, [$w], $m[0], $m[1]); nn.Parameter(torch.rand(2, $w) + 0.5)",
    "$m($x); nn.GroupNorm({1|2}, $c)",
    "$m($x); nn.{BatchNorm1d|BatchNorm2d|InstanceNorm2d}($c)",
    "F.normalize($x, dim=$d)",
    "$x.{softmax|softmax|log_softmax}({-1|$d})",
)
_CLAMPS = (
    "F.{relu|relu6}($x)",
    "F.{relu|relu6}($x)",
    "$x.clamp({min|max}={0|0.5|-0.3|1|-1})",
    "{torch.clamp|F.hardtanh}($x, {-1|0|0.2|-20}, {0.5|1|4|50})",
)
_FUNCTIONS = (
    "F.{gelu|silu|hardswish|hardsigmoid|elu|softplus|mish}($x)",
    "torch.{sigmoid|tanh|abs|neg|square}($x)",
    "F.leaky_relu($x, {0.01|0.2})",
    "$m($x); nn.PReLU({1|$c})",
    "($x.abs() + {0.5|1}).{sqrt|rsqrt|log|reciprocal}()",
    "$x.tanh().{exp|sin|cos}()",
    "F.glu($x, $d)",
)
_ARITHMETIC = (
    "$x {+|+|-|*} $y",
    "$x {+|-|*} $z",
    "$x {+|-|*|/} {0.5|2|-3|10}",
    "{1|0.5} - $x",
    "$x {+|*} $m; nn.Parameter(torch.randn({$w|1|$s}))",
    "$x / ($y.abs() + 1)",
    "torch.{maximum|minimum}($x, $y)",
    "$x * $x.mean($d, keepdim=True).sigmoid()",
)
_REDUCTIONS = (
    "$x.{mean|sum|amax|amin}({$d|$d|(-2, -1)}, keepdim={True|False})",
    "$x.{max|min}($d).values",
    "$x.{var|std}($d, keepdim=True)",
    "$x.cumsum($d)",
    "$x.{topk($k)|topk($k, $d)|sort($d)}.values",
    "F.{max|avg}_pool{1|2|2}d($x, {2|3}, {1|2}, {0|1}, ceil_mode={False|False|True})",
    "F.adaptive_{avg|avg|max}_pool2d($x, {1|1|2|3})",
    "F.interpolate($x, scale_factor={2|2|1.5|0.5}, mode='{nearest|bilinear}')",
)
_VIEWS = (
    "$x.transpose($d, {1|-1}){|.contiguous()}",
    "$x.permute(0, {2, 1|2, 3, 1|3, 1, 2})",
    "$x.flatten({1|2|1, 2})",
    "$x.{unsqueeze($d)|squeeze($d)|unflatten($d, (2, -1))}",
    "$x.reshape($x.shape[0], {-1, $w|$c, -1|2, -1, $w})",
    "$x{[:, $k:]|[..., :-$k]|[..., ::2]|[:, -1]|[..., 0]|[:, 1::2]}",
    "$x.chunk({2|3}, $d)[{0|1}]",
    "$x.{flip($d)|roll($k, $d)|repeat_interleave(2, $d)|tile(2)}",
    "$x.unsqueeze(1).expand(-1, 2, *$x.shape[1:])",
    "F.pixel_{shuffle|unshuffle}($x, 2)",
    "$x.index_select($d, $m); nn.Buffer(torch.tensor([2, 0, 1, 0]))",
)
_JOINS = (
    "torch.cat([$x, $y], $d)",
    "torch.cat([$y, $x{|, $x}], $d)",
    "torch.stack([$x, $y], $d)",
    "F.pad($x, ({1, 1|0, $k|1, 0, 2, 1}), value={0|0|-1|2.5})",
    "F.pad($x, ({1, 1|1, 1, 1, 1}), mode='{reflect|replicate}')",
    "$x.clone(); ; $t[..., :$k] {= $y[..., :$k]|*= 2|= 0}",
)
_CASTS = (
    "torch.cat([$x, $ids.unsqueeze(-1).float()], -1)",
    "$x {+|*} $ids{.float()[..., None]|[..., None].float()|[..., None]}",
    "torch.cat([$x, $x.argmax(-1, keepdim=True).float()], -1)",
    "$x * {$flags|$flags.float()|($ids != 0).unsqueeze(-1)}",
)
_MASKS = (
    "torch.where({$flags|$x > 0|$x > $y}, $x, {$y|0.0|-1.0})",
    "$x.masked_fill({$flags|~$flags}, {0|1|-5})",
    "$x.masked_fill(~$flags, {-1e4|-1e9|float('-inf')}).softmax(-1)",
    "($x + (1 - $flags.float()) * {-1e4|-1e9}).softmax(-1)",
    "F.scaled_dot_product_attention($x.tanh(), $y.tanh(), $x, is_causal={True|False})",
)
_STATE = (
    "torch.cat([$m, $x], -1); nn.Buffer(torch.zeros($lead, $k)); $m.copy_($t[..., -$k:])",
    "torch.cat([$m, $x], -1); nn.Buffer(torch.zeros($lead, $k)); $m{.copy_($x[..., -$k:])|[:] = $x[..., :$k]}",
    "$m * {0.5|0.9} + $x; nn.Buffer(torch.zeros($s)); $m.copy_($t{|.tanh()|.relu()})",
    "$x - $m; nn.Buffer(torch.zeros($s)); $m{.copy_($x)|.mul_(0.5).add_($x)|[..., :$k] = $x[..., -$k:]}",
    "torch.cat([$m[:, 1:], $x[:, :1]], 1); nn.Buffer(torch.zeros($s)); $m.copy_($t)",
)

# The weights are a guess at how common each family is, raised for those whose faults depend on their neighbours.
FAMILIES = {
    _LAYERS: 7,
    _NORMS: 1.5,
    _CLAMPS: 3,
    _FUNCTIONS: 2,
    _ARITHMETIC: 3,
    _REDUCTIONS: 2.5,
    _VIEWS: 4,
    _JOINS: 3,
    _CASTS: 0.8,
    _MASKS: 1,
    _STATE: 0.8,
}
