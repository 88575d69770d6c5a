package weir;

import module java.base;

/** The command line that tests/README.md describes: pairs of a name and a value. */
final class Options {
    private final Map<String, String> values = new HashMap<>();
    private final Map<String, Object> properties = new HashMap<>();

    Options(String[] args) {
        for (int i = 1; i < args.length; i += 2) {
            if (args[i].equals("-X")) {
                String[] property = args[i + 1].split("=", 2);
                properties.put(property[0], property[1]);
            } else {
                values.put(args[i].substring("--".length()), args[i + 1]);
            }
        }
    }

    boolean has(String name) {
        return values.containsKey(name);
    }

    String getString(String name) {
        if (!has(name)) {
            throw new IllegalArgumentException("--" + name + " is required");
        }
        return values.get(name);
    }

    long getLong(String name, long defaultValue) {
        return has(name) ? Long.parseLong(getString(name)) : defaultValue;
    }

    int[] getPartitions() {
        String[] names = has("partitions") ? getString("partitions").split(",") : new String[0];
        return Arrays.stream(names).mapToInt(Integer::parseInt).toArray();
    }

    /** A copy of the client's properties, which the caller may modify. */
    Map<String, Object> copyProperties() {
        return new HashMap<>(properties);
    }
}
