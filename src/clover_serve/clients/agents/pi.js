// A Pi extension that adds the provider for one run. pi.py describes it in the environment.
export default (pi) => pi.registerProvider("clover", JSON.parse(process.env.CLOVER_PI_PROVIDER));
