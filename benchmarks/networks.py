"""Networks in PyTorch: ResNets and DistilBERT with their published weights, the rest seeded."""

import torch
from torch import nn
from torch.nn import functional

DISTILBERT = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"


class Called(nn.Module):
    """A network whose inputs and outputs are those of `call(net, *tensors)`."""

    def __init__(self, net, call):
        super().__init__()
        self.net, self.call = net, call

    def forward(self, *tensors):
        return self.call(self.net, *tensors)


class Classifier(nn.Module):
    def __init__(self, net):
        super().__init__()
        self.net = net

    def forward(self, input_ids, attention_mask):
        return self.net(input_ids=input_ids, attention_mask=attention_mask).logits


def pretrained(kind, repository):
    """`kind` is a class of transformers, which would by default fetch kernels from the hub."""
    import transformers

    read = getattr(transformers, kind).from_pretrained
    return read(repository, dtype="float32", use_kernels=False)


def distilbert():
    return Classifier(pretrained("AutoModelForSequenceClassification", DISTILBERT)).eval()


def _conv(channels, filters, size=1, stride=1):
    return nn.Conv2d(channels, filters, size, stride, size // 2, bias=False)


class _Residual(nn.Module):
    def __init__(self, channels, width, stride, is_bottleneck):
        super().__init__()
        self.filters = 4 * width if is_bottleneck else width
        layers = (
            [(channels, width), (width, width, 3, stride), (width, self.filters)]
            if is_bottleneck
            else [(channels, width, 3, stride), (width, width, 3)]
        )
        self.depth = len(layers)
        for at, layer in enumerate(layers, 1):
            self.add_module(f"conv{at}", _conv(*layer))
            self.add_module(f"bn{at}", nn.BatchNorm2d(layer[1]))
        shortcut = _conv(channels, self.filters, 1, stride), nn.BatchNorm2d(self.filters)
        self.downsample = nn.Sequential(*shortcut if channels != self.filters else ())

    def forward(self, x):
        y = self.bn1(self.conv1(x))
        for at in range(2, self.depth + 1):
            y = getattr(self, f"bn{at}")(getattr(self, f"conv{at}")(y.relu_()))
        y += self.downsample(x)
        return y.relu_()


class ResNet(nn.Module):
    """Its parameters are named as timm's are. timm itself would bring torchvision and CUDA."""

    def __init__(self, depth):
        super().__init__()
        self.conv1, self.bn1, channels = _conv(3, 64, 7, 2), nn.BatchNorm2d(64), 64
        for stage, count in enumerate({18: (2, 2, 2, 2), 50: (3, 4, 6, 3)}[depth]):
            self.add_module(f"layer{stage + 1}", blocks := nn.Sequential())
            for at in range(count):
                stride = 2 if stage and not at else 1
                blocks.append(_Residual(channels, 64 << stage, stride, depth == 50))
                channels = blocks[-1].filters
        self.fc = nn.Linear(channels, 1000)

    def forward(self, image):
        x = functional.max_pool2d(self.bn1(self.conv1(image)).relu_(), 3, 2, 1)
        x = self.layer4(self.layer3(self.layer2(self.layer1(x))))
        return self.fc(functional.adaptive_avg_pool2d(x, 1).flatten(1))


def resnet(depth):
    from huggingface_hub import hf_hub_download
    from safetensors.torch import load_file

    weights = hf_hub_download(f"timm/resnet{depth}.a1_in1k", "model.safetensors")
    net = ResNet(depth)
    net.load_state_dict(load_file(weights))
    return net.eval()


class UNet(nn.Module):
    def __init__(self):
        super().__init__()

        def block(channels, filters):
            def layer(given):
                return nn.Conv2d(given, filters, 3, padding=1), nn.BatchNorm2d(filters), nn.ReLU()

            return nn.Sequential(*layer(channels), *layer(filters))

        self.down = nn.ModuleList([block(3, 16), block(16, 32), block(32, 64)])
        self.widen = nn.ConvTranspose2d(64, 32, 2, 2)
        self.up = nn.ModuleList([block(64, 32), block(48, 16)])
        self.head = nn.Conv2d(16, 4, 1)

    def forward(self, image):
        fine = self.down[0](image)
        middle = self.down[1](functional.max_pool2d(fine, 2))
        coarse = self.down[2](functional.max_pool2d(middle, 2))
        x = self.up[0](torch.cat([self.widen(coarse), middle], 1))
        x = functional.interpolate(x, scale_factor=2, mode="bilinear", align_corners=False)
        return self.head(self.up[1](torch.cat([x, fine], 1)))


def _silu_conv(*sizes):
    layer = _conv(*sizes)
    nn.init.kaiming_normal_(layer.weight)
    return nn.Sequential(layer, nn.BatchNorm2d(layer.out_channels), nn.SiLU())


class _C2f(nn.Module):
    def __init__(self, channels, filters):
        super().__init__()
        half = filters // 2
        self.first, self.last = _silu_conv(channels, filters), _silu_conv(3 * half, filters)
        self.inner = nn.Sequential(_silu_conv(half, half, 3), _silu_conv(half, half, 3))

    def forward(self, x):
        left, right = self.first(x).chunk(2, 1)
        return self.last(torch.cat([left, right, right + self.inner(right)], 1))


class Yolo(nn.Module):
    """YOLOv8's parts: C2f, SPPF, a nearest-neighbour neck and the DFL head, without NMS."""

    def __init__(self):
        super().__init__()

        def stage(channels):
            return nn.Sequential(
                _silu_conv(channels, 2 * channels, 3, 2), _C2f(2 * channels, 2 * channels)
            )

        self.stem = nn.Sequential(_silu_conv(3, 16, 3, 2), stage(16), stage(32))
        self.stages = nn.ModuleList([stage(64), stage(128)])
        self.narrow, self.mix = _silu_conv(256, 128), _silu_conv(512, 256)
        self.neck = nn.ModuleList([_C2f(384, 128), _C2f(192, 64)])
        self.heads = nn.ModuleList(
            nn.Sequential(_silu_conv(channels, 64, 3), nn.Conv2d(64, 144, 1))
            for channels in (64, 128, 256)
        )

    def forward(self, image):
        p3 = self.stem(image)
        p4 = self.stages[0](p3)
        pools = [self.narrow(self.stages[1](p4))]
        for _ in range(3):
            pools.append(functional.max_pool2d(pools[-1], 5, 1, 2))
        p5 = self.mix(torch.cat(pools, 1))
        p4 = self.neck[0](torch.cat([functional.interpolate(p5, scale_factor=2.0), p4], 1))
        p3 = self.neck[1](torch.cat([functional.interpolate(p4, scale_factor=2.0), p3], 1))
        found = [head(x).flatten(2) for head, x in zip(self.heads, (p3, p4, p5), strict=True)]
        boxes, classes = torch.cat(found, 2).split([64, 80], 1)
        steps = torch.arange(16.0).view(1, 1, 16, 1)
        return (boxes.reshape(1, 4, 16, -1).softmax(2) * steps).sum(2), classes.sigmoid()


class Recurrent(nn.Module):
    """Two layers of a GRU, or of an LSTM in both directions."""

    def __init__(self, kind):
        super().__init__()
        is_lstm = kind == "LSTM"
        self.cell = getattr(nn, kind)(80, 128, 2, batch_first=True, bidirectional=is_lstm)
        self.head = nn.Linear(256 if is_lstm else 128, 32)

    def forward(self, frames):
        return self.head(self.cell(frames)[0])
