package weir;

import module java.base;
import org.apache.kafka.common.security.auth.AuthenticateCallbackHandler;
import org.apache.kafka.common.security.oauthbearer.OAuthBearerToken;
import org.apache.kafka.common.security.oauthbearer.OAuthBearerValidatorCallback;

/** Lets Kafka's OAUTHBEARER server accept the tokens of AWS's MSK signers: presigned URLs in base64. */
public final class IamTokenValidator implements AuthenticateCallbackHandler {
    private IamVerifier verifier;

    private record Token(String value, Set<String> scope, long lifetimeMs, String principalName, Long startTimeMs)
            implements OAuthBearerToken {}

    @Override
    public void configure(Map<String, ?> configs, String mechanism, List<AppConfigurationEntry> jaas) {
        verifier = new IamVerifier(mechanism, configs);
    }

    @Override
    public void handle(Callback[] callbacks) throws UnsupportedCallbackException {
        for (Callback callback : callbacks) {
            if (!(callback instanceof OAuthBearerValidatorCallback validation)) {
                throw new UnsupportedCallbackException(callback);
            }
            String token = validation.tokenValue();
            IamVerifier.Session session = verifier.verify(parseClaims(token), verifier.getRegionalHost());
            validation.token(new Token(token, Set.of(), session.expiresMs(), session.arn(), null));
        }
    }

    /** The last of duplicate parameters wins, as in {@link IamSaslServer}. */
    private static Map<String, String> parseClaims(String token) {
        try {
            URI url = URI.create(new String(Base64.getUrlDecoder().decode(token), StandardCharsets.UTF_8));
            if (url.getHost() == null || url.getRawQuery() == null) {
                return Map.of();
            }
            Map<String, String> claims = new HashMap<>();
            for (String parameter : url.getRawQuery().split("&")) {
                String[] pair = parameter.split("=", 2);
                claims.put(decode(pair[0]).toLowerCase(Locale.ROOT), pair.length == 2 ? decode(pair[1]) : "");
            }
            claims.put("host", url.getHost());
            return claims;
        } catch (IllegalArgumentException _) {
            return Map.of();
        }
    }

    private static String decode(String text) {
        return URLDecoder.decode(text, StandardCharsets.UTF_8);
    }

    @Override
    public void close() {}
}
