type: cifar10
